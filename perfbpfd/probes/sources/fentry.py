"""`fentry` and `fexit`: a kernel function through a BPF trampoline, which has room for any number of calls at once."""

from __future__ import annotations

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.base.text import is_glob
from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.features import ENOTSUPP
from perfbpfd.probes.language.access import Operand
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Builtin, ContextPointer, Fact
from perfbpfd.probes.language.types import UINT64, Pointer, Type, in_one_register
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
    in_module,
    word_at,
)
from perfbpfd.probes.sources.calls import by_value, words_of
from perfbpfd.probes.sources.functions import Function, find_functions, signature_of

# The trampoline hands one frame of the stack to a call's entry and to its exit.
_CALL_ID = fixed(Value(UINT64, Builtin(Fact.CONTEXT_ADDRESS)))


def _context_word(position: int, type_: Type) -> Operand:
    """The context is an array of words: the arguments, and then the result."""
    if isinstance(type_, Pointer):
        return fixed(Value(type_, ContextPointer(WORD * position)))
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
                found.sites.append(self._site(function, facts, is_glob(name)))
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

    def _site(self, function: Function, facts: Facts, optional: bool) -> Site:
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
            terms={"ip": fixed(Value(UINT64, Builtin(Fact.FUNCTION_ADDRESS)))},
            retval=_context_word(position, result) if (result := in_one_register(signature.result)) else None,
            call_id=_CALL_ID,
            keeps_arguments=True,
            is_kernel_function=True,
            signature=str(signature),
            module=symbol.module,
            optional=optional,
            unseen=function.unseen,
        )


class Fexit(Fentry):
    name = "fexit"
    help = "The return of a kernel function that BTF describes"
    returns = True


SOURCES = [Fentry(), Fexit()]
