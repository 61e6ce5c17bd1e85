"""`fentry` and `fexit`: a kernel function through a BPF trampoline, which has room for any number of calls at once."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.base.text import is_glob
from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.features import ENOTSUPP
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.decoders.ksym import stack_in_trampoline
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Builtin, ContextPointer, Fact, Operation, Operator
from perfbpfd.probes.language.types import UINT64, Pointer, Signature, Type, in_one_register
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import (
    NAME,
    AttachPoint,
    Exit,
    Matches,
    Site,
    Source,
    Wanted,
    fixed,
    handed_over,
    in_module,
    word_at,
)
from perfbpfd.probes.sources.calls import by_value, words_of
from perfbpfd.probes.sources.functions import Function, find_functions, signature_of

# The trampoline hands one frame of the stack to a call's entry and to its exit.
_CALL_ID = fixed(Value(UINT64, Builtin(Fact.CONTEXT_ADDRESS)))
# On x86-64, a function begins with at most an endbr64 and the call of the trampoline.
_LONGEST_PATCHED_START = 16


def _context_word(position: int, type_: Type) -> Operand:
    """The context is an array of words: the arguments, and then the result."""
    if isinstance(type_, Pointer):
        return handed_over(Value(type_, ContextPointer(WORD * position)))
    return word_at(WORD * position, type_)


class _CannotHook(ProbeError):
    """Why a function that a kprobe could hook is out of fentry's reach."""

    def __init__(self, reason: Reason, message: str, in_short: str) -> None:
        super().__init__(reason, message, "use kprobe")
        self.in_short = in_short


def _check_namesakes(function: Function, name_in_btf: str, facts: Facts) -> None:
    """Raise _CannotHook if the kernel would hook another function of the same name in the place of a module's."""
    module = function.symbol.module
    if not module or facts.finds_fentry_in_its_module:
        return
    first = facts.symbols.first_named(name_in_btf)
    if first and first.module != module:
        message = (
            f"this kernel finds the function of an fentry by its name alone, so it would hook "
            f"the {name_in_btf} of {first.module or 'the kernel proper'}, not that of {module}"
        )
        raise _CannotHook(Reason.AMBIGUOUS, message, in_short="ambiguous")


def _site(function: Function, facts: Facts) -> Site:
    """The function's site. Raises _CannotHook."""
    symbol = function.symbol
    btf, signature = facts.btf(symbol.module), signature_of(function, facts)
    if btf is None or signature is None:
        message = f"fentry needs BTF for {symbol.name}, and this kernel has none"
        raise _CannotHook(Reason.UNSUPPORTED, message, in_short="no BTF")
    _check_namesakes(function, signature.name, facts)
    btf_id = btf.find(signature.name, FUNC)

    def point(attach_type: int) -> AttachPoint:
        identity = f"fentry:{symbol.module}:{symbol.address or btf_id}:{attach_type}"
        plain = AttachPoint(identity, bpf.PROG_TRACING, attach_type=attach_type, btf_id=btf_id, counts_misses=True)
        return in_module(plain, facts, symbol.module)

    arguments: dict[str, Operand] = {}
    position = 0
    for name, type_ in signature.parameters:
        in_register = in_one_register(type_)
        arguments[name] = _context_word(position, in_register) if in_register else by_value(name, type_)
        position += words_of(type_)
    return Site(
        function.name,
        point(bpf.TRACE_FENTRY),
        (Exit(point(bpf.TRACE_FEXIT), _CALL_ID),),
        arguments=arguments,
        positional=tuple(arguments.values()),
        terms={"ip": fixed(Value(UINT64, Builtin(Fact.FUNCTION_ADDRESS))), "stack": stack_in_trampoline},
        retval=_context_word(position, result) if (result := in_one_register(signature.result)) else None,
        call_id=_CALL_ID,
        keeps_arguments=True,
        is_kernel_function=True,
        may_interrupt=True,
        signature=str(signature),
        module=symbol.module,
        unseen=function.unseen,
    )


def site_if_allowed(function: Function, facts: Facts) -> Site | None:
    """The function's site, if this kernel can put a trampoline on both its entry and its return."""
    signature = signature_of(function, facts)
    if signature is None or not facts.has_trampolines:
        return None
    try:
        site = _site(function, facts)
    except _CannotHook:
        return None
    # Whether it can pass arguments on the stack shows only when a program is attached.
    words = sum(words_of(type_) for _, type_ in signature.parameters)
    must_attach = words > len(CONVENTIONS[facts.machine].arguments)
    return site if facts.allows_fexit(site.entry.btf_id, site.module, must_attach) else None


def stack_pointer_at_entry(signature: Signature, facts: Facts) -> nodes.Word:
    """In an fexit program, the stack pointer that a kprobe saw at the entry of the same call.

    It follows from the trampoline's frame, which has the arguments and then the result at the context's address.
    arch_prepare_bpf_trampoline() in the kernel's bpf_jit_comp.c describes what lies above.
    """
    words = sum(words_of(type_) for _, type_ in signature.parameters) + 1
    above_result = nodes.plus(Builtin(Fact.CONTEXT_ADDRESS), WORD * words)
    if facts.machine == "aarch64":
        # Two saved registers, padding to 16 bytes, and two frame records.
        return nodes.plus(nodes.masked(nodes.plus(above_result, 2 * WORD + 15), -16), 4 * WORD)
    # A saved frame pointer. Then a return address into the function, unless that has jumped to the trampoline.
    first = nodes.plus(above_result, WORD)
    if not facts.may_jump_to_trampolines:
        return nodes.plus(first, WORD)
    into_function = Operation(Operator.SUBTRACT, nodes.Load(Bound(), WORD), Builtin(Fact.FUNCTION_ADDRESS))
    was_called = Operation(Operator.LESS, into_function, nodes.Literal(_LONGEST_PATCHED_START))
    return nodes.Let(first, Operation(Operator.ADD, Bound(), nodes.shift_left(was_called, 3)))


class Fentry(Source):
    name = "fentry"
    help = "The entry of a kernel function that BTF describes"
    form = "a function, a glob or module:function"
    pattern = rf"([\w-]{{1,60}}:)?{NAME}"
    terms = frozenset({"args", "argN", "ip", "retval"})

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        module, _, name = target.rpartition(":")
        functions, skipped = find_functions(name, module, facts)
        found, errors = Matches(skipped=skipped), []
        for function in functions:
            try:
                found.sites.append(replace(_site(function, facts), optional=is_glob(name)))
            except _CannotHook as error:
                errors.append(error)
                found.skipped.append(f"{function.symbol.name} ({error.in_short})")
        if not found.sites:
            raise errors[0]
        return found

    def explain(self, function: str, error: OSError) -> ProbeError:
        if error.errno == ENOTSUPP:
            message = f"this kernel cannot put a BPF trampoline on {function}, which {self.name} needs"
            hint = "use kprobe; fentry needs Linux 6.4 on arm64, and older kernels take at most six arguments"
            return ProbeError(Reason.UNSUPPORTED, message, hint)
        return super().explain(function, error)


class Fexit(Fentry):
    name = "fexit"
    help = "The return of a kernel function that BTF describes"
    returns = True


SOURCES = [Fentry(), Fexit()]
