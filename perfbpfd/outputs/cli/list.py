"""`perfbpfd list`: shows what can be probed, and YAML to start from."""

from __future__ import annotations

import argparse
import json
import re
import shlex
import sys
from dataclasses import asdict

from perfbpfd.base.errors import HostError
from perfbpfd.base.text import printable
from perfbpfd.host.facts import Facts
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.entries import BUNDLED, Entry
from perfbpfd.outputs.cli.terminal import print_styled, progress

EXAMPLES = (
    "perfbpfd list                       # the bundled probes",
    "perfbpfd list 'tcp_*connect'",
    "sudo perfbpfd list 'tracepoint:block:*'",
    "perfbpfd list 'uprobe:/usr/bin/bash:read*'",
    "perfbpfd list 'usdt:libstdc++:*'",
)
_HEADINGS = {
    BUNDLED: "Bundled probes",
    "kprobe": "Kernel functions (kprobe, fentry)",
    "syscall": "System calls",
    "tracepoint": "Tracepoints",
    "rawtracepoint": "Raw tracepoints",
}
# This leaves room for a prefix within the limit on a probe's name.
_LONGEST_SUGGESTED_NAME = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pattern",
        nargs="?",
        metavar="PATTERN",
        help="a glob or a part of a name, with SOURCE: before it or not",
    )
    parser.add_argument("--limit", type=int, default=200, metavar="N", help="of each kind; 0 for all (default: 200)")
    options.add_json(parser)


def _last_part(target: str) -> str:
    """The name without its module, category or path."""
    return target.rpartition(":")[2]


def _starter_yaml(entry: Entry) -> str:
    """A small configuration that probes this entry."""
    from perfbpfd.probes.config.names import name_problem

    if entry.kind == BUNDLED:
        return f"include: [{entry.name}]"
    name = re.sub(r"\W+", "_", _last_part(entry.name), flags=re.ASCII).strip("_")[:_LONGEST_SUGGESTED_NAME]
    if name_problem(name, None):
        name = f"calls_of_{name}"
    needs_quotes = not re.fullmatch(r"[\w/.:-]+", entry.name)
    target = json.dumps(entry.name) if needs_quotes else entry.name
    return f"probes:\n  {name}:\n    {entry.kind}: {target}\n    labels: [comm]"


def _print_group(group: list[Entry]) -> None:
    kind = group[0].kind
    print_styled(_HEADINGS.get(kind, kind), "bold")
    for entry in group:
        print(f"  {printable(entry.description)}")
    print()


def _print_next_steps(entries: list[Entry], pattern: str) -> None:
    """Show how to probe the entry that the pattern names exactly, or else the first."""
    best = next((entry for entry in entries if _last_part(entry.name) == _last_part(pattern)), entries[0])
    target = best.name if best.kind == BUNDLED else f"{best.kind}:{best.name}"
    print_styled(f"# Watch it with: sudo perfbpfd top {shlex.quote(target)}", "dim")
    print(_starter_yaml(best))


def main(arguments: argparse.Namespace) -> int:
    facts = Facts()
    is_in_file = (arguments.pattern or "").startswith(("uprobe:", "uretprobe:", "usdt:"))
    if is_in_file:
        facts.expect_binaries()
    # The reader of binaries starts while this is imported.
    from perfbpfd.outputs.cli.search import search

    limit = arguments.limit if arguments.limit > 0 else None
    with progress("searching"):
        # One entry more than the limit shows that a list was cut short.
        found = search(arguments.pattern, limit + 1 if limit else None, facts)
    groups = [group[:limit] for group in found if group]
    entries = [entry for group in groups for entry in group]
    if arguments.json:
        print(json.dumps([{**asdict(entry), "yaml": _starter_yaml(entry)} for entry in entries], indent=2))
    else:
        for group in groups:
            _print_group(group)
    if limit and any(len(group) > limit for group in found):
        print(f"only the first {limit} of each kind are listed; narrow the pattern, or use --limit 0", file=sys.stderr)
    if arguments.pattern and not is_in_file and not facts.tracefs:
        print("tracepoints and system calls are not listed: that needs root, and tracefs mounted", file=sys.stderr)
    if not entries:
        raise HostError(f"nothing matches {arguments.pattern}", "try a shorter part of the name")
    if not arguments.json:
        _print_next_steps(entries, arguments.pattern or "")
    return 0
