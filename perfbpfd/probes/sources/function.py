"""`function`: a kernel function, through `fentry` where the kernel allows that, and otherwise through a kprobe."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.text import is_glob
from perfbpfd.host.facts import Facts
from perfbpfd.probes.sources.base import Matches, Site, Wanted
from perfbpfd.probes.sources.fentry import Fentry, site_if_allowed
from perfbpfd.probes.sources.functions import Function, find_functions
from perfbpfd.probes.sources.kprobe import Kprobe, need_kprobes, typed_site


def cheapest_site(function: Function, facts: Facts, at_return: bool) -> Site:
    """The function's site for fentry, or else that for a kprobe. Raises ProbeError if the kernel has neither."""
    if site := site_if_allowed(function, facts):
        # Its arguments are read at the entry, so that a probe means the same with both.
        return replace(site, keeps_arguments=False)
    need_kprobes(facts)
    site = typed_site(function, facts, at_return)
    # Another site of the probe may have a trampoline, whose program can be interrupted.
    return replace(site, entry=replace(site.entry, exclusive=False))


class AnyFunction(Fentry):
    name = "function"
    help = "The entry of a kernel function: by fentry where the kernel has that, and otherwise by a kprobe"

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        module, _, name = target.rpartition(":")
        functions, skipped = find_functions(name, module, facts)
        sites = (cheapest_site(function, facts, wanted.at_return) for function in functions)
        return Matches([replace(site, optional=is_glob(name)) for site in sites], skipped)

    def explain(self, function: str, error: OSError) -> ProbeError:
        return Kprobe().explain(function, error)


SOURCES = [AnyFunction()]
