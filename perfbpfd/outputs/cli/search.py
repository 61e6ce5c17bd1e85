"""The search behind `perfbpfd list`: finds bundled probes, functions, system calls and tracepoints by pattern."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Iterator

from perfbpfd.base.errors import ConfigError, HostError, ProbeError, Problem
from perfbpfd.base.text import is_glob
from perfbpfd.host import binaries, locations
from perfbpfd.host.facts import Facts
from perfbpfd.outputs.cli.entries import BUNDLED, Entry
from perfbpfd.probes import catalog
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import Wanted
from perfbpfd.probes.sources.files import FileSource
from perfbpfd.probes.sources.functions import Function, is_traceable, is_whole, signature_of
from perfbpfd.probes.sources.rawtracepoint import raw_signature
from perfbpfd.probes.sources.tracepoint import describe_fields, module_of

# These sources hook the same functions as a kprobe, so they share its list.
_LISTED_UNDER = {"kretprobe": "kprobe", "fentry": "kprobe", "fexit": "kprobe", "function": "kprobe"}
# The kernel generates functions with these names for its tracepoints and static calls.
_GENERATED_PREFIXES = ("__traceiter_", "__probestub_", "__bpf_trace_", "perf_trace_", "trace_", "__SCT__")


def _bundled(pattern: str, facts: Facts) -> Iterator[Entry]:
    # Listing anything else needs none of the configuration's modules.
    from perfbpfd.probes.config.load import load

    files = catalog.bundled()
    for name in fnmatch.filter(files, pattern):
        spec = load(files[name]).probes[0]
        mark = ""
        if spec.hot:
            mark = " (hot)"
        elif name in catalog.DEFAULT:
            mark = " (default)"
        yield Entry(BUNDLED, name, f"{name}{mark}: {spec.help.strip()}")


def _functions(pattern: str, facts: Facts) -> Iterator[Entry]:
    module, _, pattern = pattern.rpartition(":")
    symbols = {(each.name, each.module): each for each in facts.symbols.functions(pattern) if is_whole(each.name)}
    for _, symbol in sorted(symbols.items()):
        is_wanted = module in ("", symbol.module) and not symbol.name.startswith(_GENERATED_PREFIXES)
        if is_wanted and is_traceable(symbol, facts):
            function = Function(symbol)
            description = str(signature_of(function, facts) or symbol.name)
            if symbol.module:
                description += f" [{symbol.module}]"
            yield Entry("kprobe", function.name, description)


def _syscalls(pattern: str, facts: Facts) -> Iterator[Entry]:
    prefix = "syscalls:sys_enter_"
    for tracepoint in sorted(fnmatch.filter(facts.tracepoints, prefix + pattern)):
        for site in sources()["syscall"].find(tracepoint.removeprefix(prefix), facts, Wanted()).sites:
            yield Entry("syscall", site.function, site.signature)


def _tracepoint_names(pattern: str, facts: Facts) -> list[str]:
    """The matching tracepoints. Those of system calls have their own list, unless the pattern asks for them."""
    names = fnmatch.filter(facts.tracepoints, pattern if ":" in pattern else f"*:{pattern}")
    wants_syscalls = pattern.lstrip("*").startswith("syscalls:")
    return sorted(name for name in names if wants_syscalls or not name.startswith("syscalls:"))


def _tracepoints(pattern: str, facts: Facts) -> Iterator[Entry]:
    for name in _tracepoint_names(pattern, facts):
        if layout := facts.format(name):
            yield Entry("tracepoint", name, describe_fields(name, layout.fields))


def _raw_tracepoints(pattern: str, facts: Facts) -> Iterator[Entry]:
    if facts.tracefs:
        names = [name.partition(":")[2] for name in _tracepoint_names(pattern, facts)]
    else:
        # Without tracefs, each tracepoint still shows as a function that the kernel generates for it.
        iterators = facts.symbols.functions(f"__traceiter_{pattern}")
        names = sorted(symbol.name.removeprefix("__traceiter_") for symbol in iterators)
    for name in names:
        if signature := raw_signature(name, module_of(name, facts), facts):
            yield Entry("rawtracepoint", name, str(signature).removeprefix("int "))


_FINDERS = {
    BUNDLED: _bundled,
    "kprobe": _functions,
    "syscall": _syscalls,
    "tracepoint": _tracepoints,
    "rawtracepoint": _raw_tracepoints,
}


def _in_file(source: FileSource, target: str, most: int | None, facts: Facts) -> list[Entry]:
    """The matching functions or markers of a user's binary."""
    if not re.fullmatch(source.pattern, target):
        raise ConfigError([Problem(f"write {source.name}:{source.form}")])
    location, pattern = source.split(target)
    descriptions: dict[str, str] = {}
    errors = []
    try:
        # Only if this process sees no such file is it worth looking at all others.
        copies = binaries.distinct(locations.paths_under("", location), ()) or source.copies(target, facts)
    except ProbeError as error:
        copies, errors = [], [error]
    for copy in copies:
        binary = facts.binary(copy)
        try:
            listed = source.listed(binary, pattern, most) or source.listed(binary, f"*{pattern}*", most)
            # Of several files with one name, only some may have types.
            descriptions |= {name: max(descriptions.get(name, ""), text, key=len) for name, text in listed.items()}
        except ProbeError as error:  # such as the 32-bit library of the same name
            errors.append(error)
    if errors and not descriptions:
        raise HostError(errors[0].message, "; ".join(errors[0].hints))
    return [Entry(source.name, f"{location}:{name}", text) for name, text in sorted(descriptions.items())[:most]]


def _as_glob(pattern: str) -> str:
    """A pattern with no wildcard stands for any name that contains it."""
    if is_glob(pattern):
        return pattern
    prefix, colon, name = pattern.rpartition(":")
    return f"{prefix}{colon}*{name}*"


def search(pattern: str | None, most: int | None, facts: Facts) -> list[list[Entry]]:
    """The entries that match, in one list per kind. The search of each kind may stop after `most` entries."""
    if pattern is None:
        return [list(_bundled("*", facts))]
    kind, _, rest = pattern.partition(":")
    if isinstance(source := sources().get(kind), FileSource):
        return [_in_file(source, rest, most, facts)]
    kind = _LISTED_UNDER.get(kind, kind)
    finders = list(_FINDERS.values())
    if kind in _FINDERS and rest:
        finders, pattern = [_FINDERS[kind]], rest
    return [list(itertools.islice(finder(_as_glob(pattern), facts), most)) for finder in finders]
