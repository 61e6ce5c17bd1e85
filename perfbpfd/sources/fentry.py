"""`fentry` and `fexit`: a kernel function through a BPF trampoline, which never misses a return."""

from __future__ import annotations

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts
from perfbpfd.host.kallsyms import is_glob
from perfbpfd.kernel import bpf
from perfbpfd.language.access import Operand
from perfbpfd.language.layout import WORD
from perfbpfd.language.nodes import Builtin, ContextPointer, Fact
from perfbpfd.language.types import UINT64, Pointer, Type
from perfbpfd.language.values import Value
from perfbpfd.sources.base import NAME, AttachPoint, Matches, Site, Source, fixed, in_module, word_at
from perfbpfd.sources.calls import by_value, is_scalar, words_of
from perfbpfd.sources.functions import Function, find_functions

# The trampoline hands one frame of the stack to a call's entry and to its exit.
_FRAME = Builtin(Fact.CONTEXT_ADDRESS)


def _context_word(position: int, type_: Type) -> Operand:
    """The context is an array of words: the arguments, and then the result."""
    if isinstance(type_, Pointer):
        return fixed(Value(type_, ContextPointer(WORD * position)))
    return word_at(WORD * position, type_)


class Fentry(Source):
    name = "fentry"
    help = "The entry of a kernel function that BTF describes"
    form = "a function, a glob or module:function"
    pattern = rf"([\w-]{{1,60}}:)?{NAME}"
    terms = frozenset({"args", "argN", "ip", "retval"})

    def find(self, target: str, facts: Facts, at_return: bool) -> Matches:
        module, _, name = target.rpartition(":")
        functions, skipped = find_functions(name, module, facts)
        found = Matches(skipped=skipped)
        for function in functions:
            if site := self._site(function, facts, is_glob(name)):
                found.sites.append(site)
            else:
                found.skipped.append(f"{function.symbol.name} (no BTF)")
        if not found.sites:
            raise ProbeError(Reason.UNSUPPORTED, f"fentry needs BTF for {name}, and this kernel has none", "use kprobe")
        return found

    def _site(self, function: Function, facts: Facts, optional: bool) -> Site | None:
        """The function's site, or None if BTF does not describe it."""
        symbol = function.symbol
        btf = facts.btf(symbol.module)
        if btf is None or function.is_clone:
            return None
        names = [symbol.name] if btf.find(symbol.name, FUNC) else facts.symbols.aliases(symbol)
        signature = next(filter(None, map(btf.signature, names)), None)
        if signature is None:
            return None
        btf_id = btf.find(signature.name, FUNC)

        def point(attach_type: int) -> AttachPoint:
            identity = f"fentry:{symbol.module}:{symbol.address or btf_id}:{attach_type}"
            plain = AttachPoint(identity, bpf.PROG_TRACING, attach_type=attach_type, btf_id=btf_id, counts_misses=True)
            return in_module(plain, facts, symbol.module)

        arguments: dict[str, Operand] = {}
        position = 0
        for name, type_ in signature.parameters:
            arguments[name] = _context_word(position, type_) if is_scalar(type_) else by_value(name, type_)
            position += words_of(type_)
        return Site(
            function.name,
            point(bpf.TRACE_FENTRY),
            point(bpf.TRACE_FEXIT),
            arguments=arguments,
            positional=tuple(arguments.values()),
            terms={"ip": fixed(Value(UINT64, Builtin(Fact.FUNCTION_ADDRESS)))},
            retval=_context_word(position, signature.result) if is_scalar(signature.result) else None,
            frames=(_FRAME, _FRAME),
            keeps_arguments=True,
            signature=str(signature),
            module=symbol.module,
            optional=optional,
            warnings=function.warnings,
        )


class Fexit(Fentry):
    name = "fexit"
    help = "The return of a kernel function that BTF describes"
    returns = True


SOURCES = [Fentry(), Fexit()]
