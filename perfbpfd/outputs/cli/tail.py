"""`perfbpfd tail`: prints events as they happen, of a running daemon or of a probe run for the moment."""

from __future__ import annotations

import argparse
import contextlib
import json
import socket
import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from perfbpfd.base.errors import ConfigError, Problem
from perfbpfd.base.text import printable
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.daemon.client import ask
from perfbpfd.probes import catalog

EXAMPLES = (
    "sudo perfbpfd tail",
    "sudo perfbpfd tail oom_kills --json | jq .comm",
    "sudo perfbpfd tail syscall:openat --filter 'retval < 0' --show 'comm, str(args.filename), errno(retval)'",
)
_DEFAULT_FIELDS = ("pid", "comm")
_WIDEST_PADDING = 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "probe",
        nargs="?",
        metavar="PROBE|TARGET",
        help="one of the daemon's probes, or SOURCE:TARGET to run for the moment",
    )
    parser.add_argument("--filter", metavar="FILTER", help="show only these hits of the TARGET")
    parser.add_argument(
        "--show",
        action="append",
        default=[],
        metavar="EXPR",
        help="a field of the TARGET, or several with commas; may repeat",
    )
    options.add_cache(parser)
    parser.add_argument("--count", "-n", type=options.positive, metavar="N", help="stop after N events")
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


def _print_events(lines: Iterable[bytes], probes: list[str], arguments: argparse.Namespace) -> None:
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
                return
        print("the daemon has stopped", file=sys.stderr)


def _tail_temporary_probe(arguments: argparse.Namespace) -> None:
    """The events come through a socket pair, just as a daemon's would. Tailing a daemon needs none of these imports."""
    from perfbpfd.outputs.cli.targets import config_of, event_options
    from perfbpfd.outputs.cli.temporary import temporary_probes
    from perfbpfd.outputs.daemon.tail import client_on

    bundled = catalog.bundled().get(arguments.probe)
    has_own_events = bundled is not None and "events:" in bundled.read_text()
    probe_options = {} if has_own_events and not arguments.show else event_options(arguments.show or _DEFAULT_FIELDS)
    config = config_of([arguments.probe], None, (), arguments.filter, probe_options)
    name = config.probes[0].name
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        client_on(theirs, name) as client,
        temporary_probes(config, arguments.cache_dir, client, warns=True) as engine,
    ):
        _print_events(ours.makefile("rb"), [name], arguments)
        [probe] = engine.snapshot().probes
    unseen = sum(probe.lost.values()) + probe.books.get("events_lost", 0) + probe.books.get("missed", 0)
    if unseen:
        print(f"{unseen:,} hits were lost or skipped, and had no event", file=sys.stderr)


def main(arguments: argparse.Namespace) -> int:
    is_target = arguments.filter or arguments.show or ":" in (arguments.probe or "")
    if is_target and not arguments.probe:
        hint = "for example: tail syscall:openat --show 'comm, str(args.filename)'"
        raise ConfigError([Problem("--filter and --show need a target", hint)])
    if is_target:
        _tail_temporary_probe(arguments)
    else:
        lines = ask(arguments.control, "tail", probe=arguments.probe)
        _print_events(lines, json.loads(next(lines))["probes"], arguments)
    return 0
