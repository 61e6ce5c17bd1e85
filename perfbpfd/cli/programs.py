"""`perfbpfd programs`"""

from __future__ import annotations

import argparse
import json

from perfbpfd.base.errors import HostError
from perfbpfd.cli import options
from perfbpfd.cli.terminal import show, table, text
from perfbpfd.daemon.control import ask_once
from perfbpfd.export.summary import amount
from perfbpfd.inventory.listing import listing

EXAMPLES = ("sudo perfbpfd programs", "sudo perfbpfd programs --json | jq '.programs[].name'")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_control(parser)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    try:
        found = listing()
    except OSError:
        try:
            found = ask_once(arguments.control, "programs")
        except HostError:
            raise HostError(
                "listing BPF programs needs CAP_SYS_ADMIN; run as root, or as a running daemon's user"
            ) from None
    if arguments.json:
        print(json.dumps(found, indent=2))
        return 0
    rows = table(">ID", "TYPE", "NAME", "TAG", ">MAPS", "HELD BY")
    code = table(">ID", "ADDRESS", ">BYTES", "SYMBOL")
    for program in found["programs"]:
        holders = ", ".join(f"{each['name']}({each['pid']})" for each in program["processes"])
        memory = amount(program["map_bytes"], "bytes")
        rows.add_row(*map(text, (program["id"], program["type"], program["name"], program["tag"], memory, holders)))
        for each in program["subprograms"]:
            code.add_row(*map(text, (program["id"], each["address"], each["size"], each["name"])))
    for each in found["trampolines"]:
        code.add_row("-", each["address"], "-", text(each["name"]))
    show(rows)
    if code.row_count:
        print()
        show(code)
    return 0
