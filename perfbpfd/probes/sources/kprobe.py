"""`kprobe` and `kretprobe`: any kernel function, through the perf_kprobe PMU."""

from __future__ import annotations

import errno
from dataclasses import replace
from functools import partial

from perfbpfd.base.errors import ProbeError, Problem, Reason
from perfbpfd.base.quantities import integer
from perfbpfd.base.text import is_glob
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.multi_links import link_kprobes
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.kprobe_pmu import open_kprobe
from perfbpfd.probes.decoders.ksym import stack, stack_in_trampoline
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Load, plus
from perfbpfd.probes.language.types import UINT64, Signature
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import (
    AttachPoint,
    Exit,
    Matches,
    MultiLink,
    Site,
    Source,
    Wanted,
    fixed,
    in_module,
    is_wide,
    unreadable,
)
from perfbpfd.probes.sources.calls import instruction_pointer, kernel_entry_terms, with_call
from perfbpfd.probes.sources.fentry import site_if_allowed, stack_pointer_at_entry
from perfbpfd.probes.sources.functions import Function, find_functions, signature_of

NO_PMU = "this kernel has no kprobe PMU; use one with CONFIG_KPROBE_EVENTS, as Debian's and Ubuntu's have"
_ERRORS = {
    errno.ENOENT: (Reason.ABSENT, "is not in this kernel"),
    errno.EADDRNOTAVAIL: (Reason.AMBIGUOUS, "is ambiguous; name it as module:symbol, or probe a caller"),
    errno.EINVAL: (Reason.UNTRACEABLE, "is blacklisted or untraceable; probe one of its callers"),
    errno.EILSEQ: (Reason.UNTRACEABLE, "has no instruction that starts at that offset"),
}
_MULTI_LINK = MultiLink("kprobe_multi", "kernel", bpf.TRACE_KPROBE_MULTI, is_for_returns=False, open=link_kprobes)
_TERMS_OF_THE_PLACE = ("ip", "caller", "stack")
_PAST_THE_ENTRY = {"caller": unreadable("caller can be read only at a kernel function's entry"), "stack": stack}


def _split(target: str) -> tuple[str, str, int]:
    """A target's module, function and offset."""
    module, _, rest = target.rpartition(":")
    name, _, offset = rest.partition("+")
    return module, name, integer(offset) or 0


def _linkable(site: Site, function: Function) -> Site:
    """The site, marked as fit for a multi-link, unless it is in a module: a link would keep that from unloading."""
    if site.module or not function.symbol.address:
        return site
    return replace(site, entry=replace(site.entry, multi_link=_MULTI_LINK, multi_place=function.symbol.address))


def _site(function: Function, offset: int, facts: Facts) -> Site:
    """The site of a place in a function, without its arguments."""
    symbol = function.symbol
    text = f"{symbol.module}:{symbol.name}" if symbol.module else symbol.name
    # By address where it is known, so that two names of one function are one site.
    place = f"{symbol.address + offset:x}" if symbol.address else f"{text}+{offset}"

    def point(retprobe: bool) -> AttachPoint:
        opener = partial(open_kprobe, text, offset, retprobe)
        # Another return of the probe may be an fexit, whose program can be interrupted.
        identity, exclusive = f"kprobe:{place}:{retprobe}", not retprobe
        plain = AttachPoint(identity, bpf.PROG_KPROBE, opener, exclusive=exclusive, is_kprobe=True)
        return in_module(replace(plain, counts_misses=facts.counts_skipped_hits), facts, symbol.module)

    why_untyped = "this kernel has no BTF for it"
    if function.is_clone:
        why_untyped = f"the compiler made it {symbol.name}, whose arguments need not be those of the source"
    elif offset:
        why_untyped = "past a function's entry, its arguments have moved"
    registers = CONVENTIONS[facts.machine]
    entry_terms = _PAST_THE_ENTRY if offset else kernel_entry_terms(registers)
    return Site(
        function.name + (f"+{offset:#x}" if offset else ""),
        point(False),
        (Exit(point(True), terms=_PAST_THE_ENTRY, has_returned=True),),
        terms={"ip": instruction_pointer(registers, already_run=registers.breakpoint), **entry_terms},
        signature=why_untyped,
        module=symbol.module,
        clone=symbol.name if function.is_clone else "",
        loses_returns=True,
        is_kernel_function=True,
        may_interrupt=True,
        unseen=function.unseen,
    )


def _returning_by_fexit(site: Site, function: Function, signature: Signature, facts: Facts) -> Site:
    """The site with fexit in the place of its kretprobe, if the kernel allows that.

    A kretprobe follows only a few calls at once, and fexit any number.
    """
    of_fexit = site_if_allowed(function, facts)
    if of_fexit is None:
        return site
    at_entry = stack_pointer_at_entry(signature, facts)
    # Where the call returns to. On arm64, the trampoline has pushed that.
    returns_to = Load(plus(at_entry, 0 if CONVENTIONS[facts.machine].return_address else -WORD), WORD)
    terms = {**_PAST_THE_ENTRY, "stack": stack_in_trampoline, "ip": fixed(Value(UINT64, returns_to))}
    exit_ = Exit(of_fexit.exits[0].point, fixed(Value(UINT64, at_entry)), terms, has_returned=True)
    return replace(site, exits=(exit_,), retval=of_fexit.retval, loses_returns=False)


def typed_site(function: Function, facts: Facts, at_return: bool, offset: int = 0) -> Site:
    """The site of a place in a function, with its arguments and its result."""
    signature = None if offset else signature_of(function, facts)
    site = with_call(_site(function, offset, facts), CONVENTIONS[facts.machine], signature)
    return _returning_by_fexit(site, function, signature, facts) if at_return and signature else site


def need_kprobes(facts: Facts) -> None:
    if not facts.has_pmu("kprobe"):
        raise ProbeError(Reason.NO_PMU, NO_PMU)


class Kprobe(Source):
    name = "kprobe"
    help = "The entry of a kernel function"
    form = "a function, a glob, module:function or function+offset"
    pattern = r"([\w-]{1,60}:)?[A-Za-z0-9_.*?\[\]!-]{1,200}(\+(0x[0-9a-fA-F]{1,8}|[0-9]{1,9}))?"
    terms = frozenset({"args", "argN", "ip", "caller", "retval"})

    def check(self, target: str, at_return: bool) -> None:
        _, name, offset = _split(target)
        if offset and at_return:
            raise Problem(f"{target} is inside a function, so it has no return", "probe the function's entry instead")
        if offset and is_glob(name):
            raise Problem(f"{target} joins a glob with an offset", "name one function")

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        need_kprobes(facts)
        module, name, offset = _split(target)
        functions, skipped = find_functions(name, module, facts)
        # A link has one pool for the returns of all its functions, and its registers tell another place.
        reads_only_arguments = not wanted.at_return and wanted.terms.isdisjoint(_TERMS_OF_THE_PLACE)
        is_wide_glob = is_wide(name, len(functions), wanted) and reads_only_arguments
        # Finding a signature is a search through all of BTF, which is most of the time that a wide glob takes.
        if not is_wide_glob or any(term.startswith("arg") for term in wanted.terms):
            sites = [typed_site(function, facts, wanted.at_return, offset) for function in functions]
        else:
            sites = [_site(function, offset, facts) for function in functions]
        if is_wide_glob and facts.has_kprobe_multi:
            sites = [_linkable(site, function) for site, function in zip(sites, functions, strict=True)]
        return Matches([replace(site, optional=is_glob(name)) for site in sites], skipped)

    def explain(self, function: str, error: OSError) -> ProbeError:
        if error.errno in _ERRORS:
            reason, what = _ERRORS[error.errno]
            return ProbeError(reason, f"{function} {what}")
        return super().explain(function, error)


class Kretprobe(Kprobe):
    name = "kretprobe"
    help = "The return of a kernel function"
    returns = True


SOURCES = [Kprobe(), Kretprobe()]
