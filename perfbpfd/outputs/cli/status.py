"""`perfbpfd status`: shows the state and the books of each probe of a running daemon."""

from __future__ import annotations

import argparse
import json

from perfbpfd.base.errors import ProbeState
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.terminal import STATE_STYLES, show, table, text
from perfbpfd.outputs.daemon.client import ask_once
from perfbpfd.outputs.export.summary import Summary, books_with_lost
from perfbpfd.outputs.export.verdict import COMPLETE

EXAMPLES = ("sudo perfbpfd status", "sudo perfbpfd status --json | jq '.probes[].books'")
_TABLE_BOOKS = ("hits", "recorded", "filtered", "lost", "pending", "missed")
# These are shown below the table, and only when they are not 0. What is missing is in the verdict.
_NOTED_BOOKS = ("events_delivered", "labels_cut", "unmatched_ends", "replaced")
# In seconds.
_NOTED_AGE = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_control(parser)
    options.add_json(parser)


def _notes(probe: Summary) -> list[str]:
    """The lines to print about one probe below the table."""
    books = probe["books"]
    counts = [f"{name.replace('_', ' ')} {books[name]:,}" for name in _NOTED_BOOKS if books.get(name)]
    notes = [] if probe["verdict"] == COMPLETE else [probe["verdict"]]
    notes += [line.strip() for line in probe["cause"].splitlines()]
    notes += [f"chose {target}" for target in probe["chosen"]]
    if probe.get("paths"):
        notes.append("attached through " + " and ".join(probe["paths"]))
    if counts:
        notes.append(", ".join(counts))
    if (oldest := books.get("oldest_pending_ns", 0) / 1e9) >= _NOTED_AGE:
        notes.append(f"its oldest pending call began {oldest:,.0f} s ago; `perfbpfd pending` lists them")
    notes += [f"warning: {warning}" for warning in probe["warnings"]]
    notes += [f"in the profile: {note}" for note in probe.get("profile_notes", ())]
    return notes


def _print_table(probes: list[Summary]) -> None:
    rows = table("PROBE", "STATE", *(f">{name.upper()}" for name in _TABLE_BOOKS), "VERDICT")
    for probe in probes:
        books = books_with_lost(probe)
        state = ProbeState(probe["state"])
        numbers = (f"{books[name]:,}" if name in books else "-" for name in _TABLE_BOOKS)
        verdict = COMPLETE if probe["verdict"] == COMPLETE else text("incomplete", "yellow")
        rows.add_row(text(probe["name"]), text(state, STATE_STYLES[state]), *numbers, verdict)
    show(rows)


def _print_notes(probe: Summary) -> None:
    notes = _notes(probe)
    if not notes:
        return
    print()
    show(text(f"{probe['name']} ({probe['reason']})" if probe["reason"] else probe["name"], "bold"))
    # In a table, a long note stays indented when it wraps.
    lines = table("", "")
    for note in notes:
        lines.add_row(" ", text(note))
    show(lines)


def main(arguments: argparse.Namespace) -> int:
    status = ask_once(arguments.control, "status")
    if arguments.json:
        print(json.dumps(status, indent=2))
        return int("refused" in status)
    if "refused" in status:
        print(status["refused"])
        return 1
    _print_table(status["probes"])
    for probe in status["probes"]:
        _print_notes(probe)
    if not status["ready"]:
        print("\nThe daemon is still starting; probes appear as they are tried.")
    return 0
