"""`perfbpfd reload`: makes a running daemon read its configuration again, and prints how that went."""

from __future__ import annotations

import argparse
import sys

from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.terminal import progress
from perfbpfd.outputs.daemon.client import ask_once

EXAMPLES = ("sudo perfbpfd reload",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_control(parser)


def main(arguments: argparse.Namespace) -> int:
    with progress("reloading"):
        answer = ask_once(arguments.control, "reload")
    print("\n".join(answer["messages"]), file=sys.stderr if answer["status"] else sys.stdout)
    return int(answer["status"])
