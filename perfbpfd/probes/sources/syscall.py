"""`syscall`: a system call, through its entry points or its pair of tracepoints."""

from __future__ import annotations

import errno
import fnmatch
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from perfbpfd.base.errors import ProbeError, Reason, mismatch, suggest
from perfbpfd.base.text import is_glob
from perfbpfd.host.elf.answers import Returns
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.access import Operand, Types
from perfbpfd.probes.language.nodes import Literal
from perfbpfd.probes.language.types import SYSCALL_RESULT
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import (
    NAME,
    Exit,
    Matches,
    Site,
    Source,
    Wanted,
    check_site_count,
    may_be_absent,
    word_at,
)
from perfbpfd.probes.sources.calls_of_32_bits import NATIVE_PREFIXES, EntryPoints
from perfbpfd.probes.sources.syscall_routes import routed, with_arguments_at_return
from perfbpfd.probes.sources.tracepoint import (
    SYSCALL_TERMS,
    describe_fields,
    need_tracefs,
    read_field,
    tracepoint_point,
)

_ENTER = "syscalls:sys_enter_"
_EXIT = "syscalls:sys_exit_"
_PREFIX = re.compile(r"^(__(x64|arm64|do|se)_)?sys_")
# The manual's names for calls whose tracepoints have others.
ALIASES = {
    "stat": "newstat",
    "fstat": "newfstat",
    "lstat": "newlstat",
    "fstatat": "newfstatat",
    "uname": "newuname",
    "sendfile": "sendfile64",
    "umount2": "umount",
    "pread": "pread64",
    "pwrite": "pwrite64",
    "prlimit": "prlimit64",
    "_sysctl": "sysctl",
}
# Where the arguments begin in the entry's record, and where the result is in the exit's.
_FIRST_ARGUMENT = 16
# The beginning of the name of each system call's wrapper: the function that is given the caller's registers.
WRAPPER_PREFIX = NATIVE_PREFIXES[MACHINE]


def at_wrappers(source: str, targets: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """A source and targets that hook the wrappers of the same system calls. Raises ProbeError if they are none."""
    if source == Syscall.name:
        calls = (_PREFIX.sub("", target) for target in targets)
        return "kprobe", tuple(WRAPPER_PREFIX + ALIASES.get(call, call) for call in calls)
    for target in targets:
        if source != "kprobe" or not re.match(r"__(x64|ia32|arm64)_", target):
            raise mismatch(f"{source} {target} is none")
    return source, targets


def _with_arguments_that_may_fail(site: Site) -> Site:
    """The site, laid out like those for 32-bit callers, which read their arguments and some results from memory."""

    def read(operand: Operand, types: Types) -> Value:
        return may_be_absent(operand(types))

    arguments = {name: partial(read, operand) for name, operand in site.arguments.items()}
    retval = partial(read, site.retval) if site.retval else None
    return replace(site, arguments=arguments, positional=tuple(arguments.values()), retval=retval)


class Syscall(Source):
    name = "syscall"
    help = "A system call"
    form = "a system call's name, or a glob"
    pattern = NAME
    terms = frozenset({"args", "argN", "retval"})
    most_arguments = 6
    known_terms = MappingProxyType({"retval": Value(SYSCALL_RESULT, Literal(0))})

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        need_tracefs(facts)
        name = _PREFIX.sub("", target)

        def known() -> list[str]:
            return [event.removeprefix(_ENTER) for event in facts.tracepoints if event.startswith(_ENTER)]

        # For each call: the name to show, and the name of its tracepoints.
        if is_glob(name):
            calls = {call: call for call in fnmatch.filter(known(), name)}
            calls |= {usual: ALIASES[usual] for usual in fnmatch.filter(ALIASES, name) if ALIASES[usual] not in calls}
        else:
            calls = {name: ALIASES.get(name, name)}
        check_site_count(target, len(calls))
        sites = [site for shown, call in calls.items() if (site := self._site(shown, call, facts, is_glob(name)))]
        if not sites:
            raise ProbeError(
                Reason.ABSENT, f"no system call {name} in this kernel", suggest(name, [*known(), *ALIASES])
            )
        # On x86-64, an execveat that succeeds passes the exit tracepoint of execve.
        if wanted.returns is Returns.PAIRED and facts.machine == "x86_64":
            for position, site in enumerate(sites):
                if site.function == "execveat" and (execve := self._site("execve", "execve", facts, optional=False)):
                    sites[position] = replace(site, exits=site.exits + execve.exits)
        return self._with_twins(sites, calls, facts, wanted) if wanted.takes_any_hook else Matches(sites)

    def _with_twins(self, sites: list[Site], calls: Mapping[str, str], facts: Facts, wanted: Wanted) -> Matches:
        """The sites by the best route, each followed by those of the same call for 32-bit callers."""
        entry_points, found = EntryPoints(facts), Matches()
        for site in sites:
            call, twins = calls[site.function], []
            try:
                twins = entry_points.twins(site, call, wanted.at_return)
            except ProbeError as error:
                found.skipped.append(f"the 32-bit callers of {site.function} ({error.message})")
            native, *others = routed(site, twins, call, len(sites), facts, wanted)
            if wanted.returns is Returns.ALONE and site.keeps_memory and facts.btf():
                native, *others = with_arguments_at_return(site, native, others, facts.machine)
            found.sites += (_with_arguments_that_may_fail(native), *others)
        return found

    def explain(self, function: str, error: OSError) -> ProbeError:
        """A trampoline that is full is no shortage of the host's, since the tracepoints may still have room."""
        explained = super().explain(function, error)
        return (
            ProbeError(Reason.ATTACH, explained.message, *explained.hints) if error.errno == errno.E2BIG else explained
        )

    def _site(self, shown: str, call: str, facts: Facts, optional: bool) -> Site | None:
        entry_name, exit_name = _ENTER + call, _EXIT + call
        entry, exit_ = facts.format(entry_name), facts.format(exit_name)
        if entry is None or exit_ is None:
            return None
        fields = tuple(field for field in entry.fields if field.offset >= _FIRST_ARGUMENT and field.size == 8)
        arguments = {field.name: partial(read_field, field) for field in fields}
        return Site(
            shown,
            tracepoint_point(entry_name, entry, facts),
            (Exit(tracepoint_point(exit_name, exit_, facts)),),
            arguments=arguments,
            positional=tuple(arguments.values()),
            terms=SYSCALL_TERMS,
            retval=word_at(_FIRST_ARGUMENT, SYSCALL_RESULT),
            signature=describe_fields(shown, fields),
            optional=optional,
            keeps_memory=not call.startswith("exec"),
        )


SOURCES = [Syscall()]
