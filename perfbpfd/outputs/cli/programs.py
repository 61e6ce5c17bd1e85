"""`perfbpfd programs`: lists the BPF programs that are loaded on this host."""

from __future__ import annotations

import argparse
import json
from typing import Any

from perfbpfd.base.errors import HostError
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.terminal import show, table, text
from perfbpfd.outputs.daemon.client import ask_once
from perfbpfd.outputs.export.human_text import amount
from perfbpfd.reading.inventory.listing import listing

EXAMPLES = ("sudo perfbpfd programs", "sudo perfbpfd programs --json | jq '.programs[].name'")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_control(parser)
    options.add_json(parser)


def _read_listing(control: str) -> dict[str, Any]:
    """Ask the kernel for the programs. If this process may not, ask a running daemon, which may."""
    try:
        return listing()
    except OSError as error:
        kernel_error = error
    try:
        answer: dict[str, Any] = ask_once(control, "programs")
        return answer
    except HostError:
        # The daemon was only a second chance, so the failure to report is the first.
        if isinstance(kernel_error, PermissionError):
            remedy = "run as root, or as a running daemon's user"
            raise HostError("listing BPF programs needs CAP_SYS_ADMIN", remedy) from None
        remedy = "`perfbpfd doctor` tells what is lacking"
        raise HostError(f"cannot list BPF programs: {kernel_error.strerror}", remedy) from None


def _print_programs(found: dict[str, Any]) -> None:
    rows = table(">ID", "TYPE", "NAME", "TAG", ">MAPS", "HELD BY")
    for program in found["programs"]:
        holders = ", ".join(f"{process['name']}({process['pid']})" for process in program["processes"])
        memory = amount(program["map_bytes"], "bytes")
        rows.add_row(*map(text, (program["id"], program["type"], program["name"], program["tag"], memory, holders)))
    show(rows)


def _print_symbols(found: dict[str, Any]) -> None:
    """Print where the code of each subprogram and trampoline lies, if any is known."""
    rows = table(">ID", "ADDRESS", ">BYTES", "SYMBOL")
    for program in found["programs"]:
        for symbol in program["subprograms"]:
            rows.add_row(*map(text, (program["id"], symbol["address"], symbol["size"], symbol["name"])))
    for symbol in found["trampolines"]:
        rows.add_row("-", symbol["address"], "-", text(symbol["name"]))
    if rows.row_count:
        print()
        show(rows)


def main(arguments: argparse.Namespace) -> int:
    found = _read_listing(arguments.control)
    if arguments.json:
        print(json.dumps(found, indent=2))
    else:
        _print_programs(found)
        _print_symbols(found)
    return 0
