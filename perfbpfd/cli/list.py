"""`perfbpfd list`"""

from __future__ import annotations

import argparse
import fnmatch
import itertools
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from perfbpfd import catalog
from perfbpfd.base.errors import ConfigError, HostError, ProbeError, Problem
from perfbpfd.cli import options
from perfbpfd.cli.terminal import progress, show, text
from perfbpfd.config.load import load
from perfbpfd.config.names import name_problem
from perfbpfd.host.facts import Facts
from perfbpfd.host.kallsyms import is_glob
from perfbpfd.sources import sources
from perfbpfd.sources.functions import Function, is_traceable, is_whole
from perfbpfd.sources.kprobe import signature_of
from perfbpfd.sources.rawtracepoint import raw_signature
from perfbpfd.sources.tracepoint import describe_fields, module_of
from perfbpfd.sources.uprobe import FileSource

EXAMPLES = (
    "perfbpfd list                       # the bundled probes",
    "perfbpfd list 'tcp_*connect'",
    "sudo perfbpfd list 'tracepoint:block:*'",
    "perfbpfd list 'uprobe:/usr/bin/bash:read*'",
)
_HEADINGS = {
    "bundled": "Bundled probes",
    "kprobe": "Kernel functions (kprobe, fentry)",
    "syscall": "System calls",
}
_HEADINGS |= {"tracepoint": "Tracepoints", "rawtracepoint": "Raw tracepoints"}
_SAME_AS = {"kretprobe": "kprobe", "fentry": "kprobe", "fexit": "kprobe"}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    description: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pattern",
        nargs="?",
        metavar="PATTERN",
        help="a glob or a part of a name, with SOURCE: before it or not",
    )
    parser.add_argument("--limit", type=int, default=200, metavar="N", help="of each kind; 0 for all (default: 200)")
    options.add_json(parser)


def _bundled(pattern: str, facts: Facts) -> Iterator[Entry]:
    for name in fnmatch.filter(catalog.bundled(), pattern):
        spec = load(catalog.bundled()[name]).probes[0]
        mark = " (hot)" if spec.hot else " (default)" if name in catalog.DEFAULT else ""
        yield Entry("bundled", name, f"{name}{mark}: {spec.help.strip()}")


def _functions(pattern: str, facts: Facts) -> Iterator[Entry]:
    module, _, pattern = pattern.rpartition(":")
    found = {(each.name, each.module): each for each in facts.symbols.functions(pattern) if is_whole(each.name)}
    for _, symbol in sorted(found.items()):
        generated = symbol.name.startswith(
            ("__traceiter_", "__probestub_", "__bpf_trace_", "perf_trace_", "trace_", "__SCT__")
        )
        if not generated and module in ("", symbol.module) and is_traceable(symbol, facts):
            function = Function(symbol)
            description = (
                f"{signature_of(function, facts) or symbol.name}{f' [{symbol.module}]' if symbol.module else ''}"
            )
            yield Entry("kprobe", function.name, description)


def _syscalls(pattern: str, facts: Facts) -> Iterator[Entry]:
    for name in sorted(fnmatch.filter(facts.tracepoints, f"syscalls:sys_enter_{pattern}")):
        for site in sources()["syscall"].find(name.partition("sys_enter_")[2], facts, False).sites:
            yield Entry("syscall", site.function, site.signature)


def _tracepoint_names(pattern: str, facts: Facts) -> list[str]:
    names = fnmatch.filter(facts.tracepoints, pattern if ":" in pattern else f"*:{pattern}")
    return sorted(
        name for name in names if not name.startswith("syscalls:") or pattern.lstrip("*").startswith("syscalls:")
    )


def _tracepoints(pattern: str, facts: Facts) -> Iterator[Entry]:
    for name in _tracepoint_names(pattern, facts):
        if format_ := facts.format(name):
            yield Entry("tracepoint", name, describe_fields(name, format_.fields))


def _raw_tracepoints(pattern: str, facts: Facts) -> Iterator[Entry]:
    names = [name.partition(":")[2] for name in _tracepoint_names(pattern, facts)]
    if not facts.tracefs:
        names = sorted(
            each.name.removeprefix("__traceiter_") for each in facts.symbols.functions(f"__traceiter_{pattern}")
        )
    for name in names:
        if signature := raw_signature(name, module_of(name, facts), facts):
            yield Entry("rawtracepoint", name, str(signature).removeprefix("int "))


_FINDERS = {
    "bundled": _bundled,
    "kprobe": _functions,
    "syscall": _syscalls,
    "tracepoint": _tracepoints,
    "rawtracepoint": _raw_tracepoints,
}


def _in_file(source: FileSource, target: str, facts: Facts) -> list[Entry]:
    if not re.fullmatch(source.pattern, target):
        raise ConfigError([Problem(f"write {source.name}:{source.form}")])
    try:
        sites = source.find(target, facts, False).sites
    except ProbeError as error:
        raise HostError("; ".join((error.message, *error.hints))) from None
    found = {site.function: site.signature if site.typed else site.function for site in sites}
    return [Entry(source.name, f"{source.path(target)}:{name}", shown) for name, shown in sorted(found.items())]


def _find(pattern: str | None, limit: int, facts: Facts) -> list[list[Entry]]:
    if pattern is None:
        return [list(_bundled("*", facts))]
    kind, _, rest = pattern.partition(":")
    if isinstance(source := sources().get(kind), FileSource):
        return [_in_file(source, rest, facts)]
    kind = _SAME_AS.get(kind, kind)
    finders, pattern = ([_FINDERS[kind]], rest) if kind in _FINDERS and rest else (list(_FINDERS.values()), pattern)
    prefix, colon, name = pattern.rpartition(":")
    pattern = pattern if is_glob(pattern) else f"{prefix}{colon}*{name}*"
    return [list(itertools.islice(finder(pattern, facts), limit + 1 if limit > 0 else None)) for finder in finders]


def starter(entry: Entry) -> str:
    """YAML to start from."""
    if entry.kind == "bundled":
        return f"include: [{entry.name}]"
    name = re.sub(r"\W+", "_", entry.name.rpartition(":")[2], flags=re.ASCII).strip("_")[:50]
    name = f"calls_of_{name}" if name_problem(name, None) else name
    target = entry.name if re.fullmatch(r"[\w/.:-]+", entry.name) else json.dumps(entry.name)
    return f"probes:\n  {name}:\n    {entry.kind}: {target}\n    labels: [comm]"


def main(arguments: argparse.Namespace) -> int:
    facts, limit = Facts(), arguments.limit
    with progress("searching"):
        groups = [group for group in _find(arguments.pattern, limit, facts) if group]
    entries = [entry for group in groups for entry in group[: limit if limit > 0 else None]]
    if arguments.json:
        print(json.dumps([{**asdict(entry), "yaml": starter(entry)} for entry in entries], indent=2))
    for group in () if arguments.json else groups:
        show(text(_HEADINGS.get(group[0].kind, group[0].kind), "bold"))
        for entry in group[: limit if limit > 0 else None]:
            print(f"  {text(entry.description).plain}")
        print()
    if 0 < limit < max(map(len, groups), default=0):
        print(
            f"only the first {limit} of each kind are listed; narrow the pattern, or use --limit 0",
            file=sys.stderr,
        )
    if arguments.pattern and not facts.tracefs:
        print(
            "tracepoints and system calls are not listed: that needs root, and tracefs mounted",
            file=sys.stderr,
        )
    if not entries:
        raise HostError(f"nothing matches {arguments.pattern}; try a shorter part of the name")
    if not arguments.json:
        asked = (arguments.pattern or "").rpartition(":")[2]
        best = next((entry for entry in entries if entry.name.rpartition(":")[2] == asked), entries[0])
        target = best.name if best.kind == "bundled" else f"{best.kind}:{best.name}"
        show(text(f"# Watch it with: sudo perfbpfd top {target}", "dim"))
        print(starter(best))
    return 0
