"""`perfbpfd tail`: prints a running daemon's events as they happen."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from datetime import datetime
from typing import Any

from perfbpfd.base.text import printable
from perfbpfd.cli import options
from perfbpfd.daemon.client import ask

EXAMPLES = ("sudo perfbpfd tail", "sudo perfbpfd tail oom_kills --json | jq .comm")
_WIDEST_PADDING = 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("probe", nargs="?", metavar="PROBE", help="only this probe's events")
    parser.add_argument("--count", "-n", type=int, metavar="N", help="stop after N events")
    options.add_control(parser)
    options.add_json(parser)


def _field_text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, list):
        # A stack, with the innermost frame first.
        return " < ".join(map(str, value))
    return str(value)


def _time_of_day(timestamp: float) -> str:
    """The local time, to the millisecond."""
    return datetime.fromtimestamp(timestamp).time().isoformat(timespec="milliseconds")


class _Aligner:
    """Formats events in columns. Each column is as wide as its widest value so far, up to a limit."""

    def __init__(self, probes: list[str]) -> None:
        self._name_width = max(map(len, probes), default=0)
        # By probe and field, since each probe's events have fields of their own.
        self._field_widths: dict[tuple[str, str], int] = {}

    def line(self, event: dict[str, Any]) -> str:
        probe = event["probe"]
        self._name_width = max(self._name_width, min(len(probe), _WIDEST_PADDING))
        cells = [_time_of_day(event["timestamp"]), probe.ljust(self._name_width)]
        for name, value in event.items():
            if name not in ("timestamp", "probe"):
                cell = printable(f"{name}={_field_text(value)}")
                width = max(self._field_widths.get((probe, name), 0), min(len(cell), _WIDEST_PADDING))
                self._field_widths[probe, name] = width
                cells.append(cell.ljust(width))
        return "  ".join(cells).rstrip()


def main(arguments: argparse.Namespace) -> int:
    lines = ask(arguments.control, "tail", probe=arguments.probe)
    probes = json.loads(next(lines))["probes"]
    awaited = ", ".join(probes) or "any probe; none has `events` yet"
    print(f"waiting for events of {awaited}", file=sys.stderr, flush=True)
    aligner = _Aligner(probes)
    printed = 0
    # Ctrl-C is the usual way to end this command.
    with contextlib.suppress(KeyboardInterrupt):
        for line in lines:
            if not line.endswith(b"\n"):
                # The daemon stopped in the middle of this line.
                break
            if line.startswith(b'{"dropped"'):
                print(f"{json.loads(line)['dropped']:,} events skipped: this reader is too slow", file=sys.stderr)
                continue
            print(line.decode().rstrip("\n") if arguments.json else aligner.line(json.loads(line)), flush=True)
            printed += 1
            if printed == arguments.count:
                return 0
        print("the daemon has stopped", file=sys.stderr)
    return 0
