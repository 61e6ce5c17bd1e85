"""`perfbpfd status`"""

from __future__ import annotations

import argparse
import json
from typing import Any

from perfbpfd.cli import options
from perfbpfd.cli.terminal import STATE_STYLES, show, table, text
from perfbpfd.daemon.control import ask_once

EXAMPLES = ("sudo perfbpfd status", "sudo perfbpfd status --json | jq '.probes[].books'")
_BOOKS = ("hits", "recorded", "filtered", "lost", "pending")
_NOTED = ("events_delivered", "events_lost", "events_unwritten", "overflow", "missed", "unmatched_ends")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_control(parser)
    options.add_json(parser)


def _notes(probe: dict[str, Any]) -> list[str]:
    counts = [f"{name.replace('_', ' ')} {probe['books'][name]:,}" for name in _NOTED if probe["books"].get(name)]
    counts += [f"lost to {reason} {count:,}" for reason, count in probe["lost"].items() if count]
    chosen = [f"chose {target}" for target in probe["chosen"]]
    warnings = [f"warning: {warning}" for warning in probe["warnings"]]
    return [
        *(line.strip() for line in probe["cause"].splitlines()),
        *chosen,
        *filter(None, [", ".join(counts)]),
        *warnings,
    ]


def main(arguments: argparse.Namespace) -> int:
    status = ask_once(arguments.control, "status")
    if arguments.json:
        print(json.dumps(status, indent=2))
        return 0
    rows = table("PROBE", "STATE", *(f">{name.upper()}" for name in _BOOKS))
    for probe in status["probes"]:
        books = {**probe["books"], **({"lost": sum(probe["lost"].values())} if probe["lost"] else {})}
        numbers = (f"{books[name]:,}" if name in books else "-" for name in _BOOKS)
        rows.add_row(text(probe["name"]), text(probe["state"], STATE_STYLES[probe["state"]]), *numbers)
    show(rows)
    for probe in status["probes"]:
        if notes := _notes(probe):
            print()
            show(text(probe["name"] + (f" ({probe['reason']})" if probe["reason"] else ""), "bold"))
            lines = table("", "")
            for note in notes:
                lines.add_row(" ", text(note))
            show(lines)
    if not status["ready"]:
        print("\nThe daemon is still starting; probes appear as they are tried.")
    return 0
