"""`perfbpfd tail`"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
from typing import Any

from perfbpfd.base.text import printable
from perfbpfd.cli import options
from perfbpfd.daemon.control import ask

EXAMPLES = ("sudo perfbpfd tail", "sudo perfbpfd tail oom_kills --json | jq .comm")
_WIDEST_PADDING = 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("probe", nargs="?", metavar="PROBE", help="only this probe's events")
    parser.add_argument("--count", "-n", type=int, metavar="N", help="stop after N events")
    options.add_control(parser)
    options.add_json(parser)


def aligned(event: dict[str, Any], widths: dict[object, int]) -> str:
    """Each column is as wide as its widest value so far."""
    when, probe = event.pop("timestamp"), event.pop("probe")
    cells: dict[object, str] = {None: probe}
    for name, value in event.items():
        shown = "-" if value is None else " < ".join(value) if isinstance(value, list) else value
        cells[probe, name] = printable(f"{name}={shown}")
    for key, cell in cells.items():
        widths[key] = max(widths.get(key, 0), min(len(cell), _WIDEST_PADDING))
    clock = time.strftime("%H:%M:%S", time.localtime(when)) + f"{when % 1:.6f}"[1:5]
    return "  ".join((clock, *(cell.ljust(widths[key]) for key, cell in cells.items()))).rstrip()


def main(arguments: argparse.Namespace) -> int:
    lines = ask(arguments.control, "tail", probe=arguments.probe)
    probes = json.loads(next(lines))["probes"]
    print(
        f"waiting for events of {', '.join(probes) or 'any probe; none has `events` yet'}",
        file=sys.stderr,
        flush=True,
    )
    widths: dict[object, int] = {None: max(map(len, probes), default=0)}
    count = 0
    with contextlib.suppress(KeyboardInterrupt):
        for line in lines:
            if line.startswith(b'{"dropped"'):
                print(
                    f"{json.loads(line)['dropped']:,} events skipped: this reader is too slow",
                    file=sys.stderr,
                )
            elif line.endswith(b"\n"):
                print(
                    line.decode().rstrip("\n") if arguments.json else aligned(json.loads(line), widths),
                    flush=True,
                )
                count += 1
                if count == arguments.count:
                    return 0
        print("the daemon has stopped", file=sys.stderr)
    return 0
