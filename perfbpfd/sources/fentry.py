"""`fentry` and `fexit`: a kernel function through a BPF trampoline, which never misses a return."""

from __future__ import annotations

from functools import partial

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts
from perfbpfd.host.kallsyms import is_glob
from perfbpfd.kernel import bpf
from perfbpfd.language.code import Code, Operand
from perfbpfd.language.types import UINT64, Pointer, Type
from perfbpfd.language.values import Value
from perfbpfd.sources.base import NAME, AttachPoint, Found, Site, Source, in_module
from perfbpfd.sources.calls import by_value, is_scalar
from perfbpfd.sources.functions import Function, find_functions


def _slot(position: int, type_: Type, code: Code) -> Value:
    if isinstance(type_, Pointer):
        # Loaded directly it would be a typed pointer to the verifier, which allows it little arithmetic.
        return Value(type_, code.let(f"PLAIN_AT(ctx + {8 * position})"))
    return code.context(8 * position, type_)


def _frame(code: Code) -> Value:
    # The trampoline hands one frame of the stack to a call's entry and to its exit.
    return Value(UINT64, code.context_address())


def _ip(code: Code) -> Value:
    return Value(UINT64, code.let("function_address(ctx)"))


class Fentry(Source):
    name = "fentry"
    help = "The entry of a kernel function that BTF describes"
    form = "a function, a glob or module:function"
    pattern = rf"([\w-]{{1,60}}:)?{NAME}"
    terms = frozenset({"args", "argN", "ip", "retval"})

    def find(self, target: str, facts: Facts, at_return: bool) -> Found:
        module, _, name = target.rpartition(":")
        functions, skipped = find_functions(name, module, facts)
        found = Found(skipped=skipped)
        for function in functions:
            if site := self._site(function, facts, is_glob(name)):
                found.sites.append(site)
            else:
                found.skipped.append(f"{function.symbol.name} (no BTF)")
        if not found.sites:
            raise ProbeError(Reason.UNSUPPORTED, f"fentry needs BTF for {name}, and this kernel has none", "use kprobe")
        return found

    def _site(self, function: Function, facts: Facts, optional: bool) -> Site | None:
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
        slot = 0
        for name, type_ in signature.parameters:
            arguments[name] = partial(_slot, slot, type_) if is_scalar(type_) else by_value(name, type_)
            slot += (type_.size + 7) // 8
        return Site(
            function.name,
            point(bpf.TRACE_FENTRY),
            point(bpf.TRACE_FEXIT),
            arguments=arguments,
            positional=tuple(arguments.values()),
            terms={"ip": _ip},
            retval=partial(_slot, slot, signature.result) if is_scalar(signature.result) else None,
            frames=(_frame, _frame),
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
