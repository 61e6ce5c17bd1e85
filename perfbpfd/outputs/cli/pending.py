"""`perfbpfd pending`: the timed calls that have begun and not ended, with the stacks of their threads."""

from __future__ import annotations

import argparse
import json
from typing import Any

from perfbpfd.base.text import printable
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.terminal import print_styled
from perfbpfd.outputs.daemon.client import ask_once

EXAMPLES = ("sudo perfbpfd pending", "sudo perfbpfd pending stuck_tasks --limit 100", "sudo perfbpfd pending --json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("probe", nargs="?", metavar="PROBE", help="only the calls of this probe (default: of all)")
    parser.add_argument(
        "--limit",
        type=options.positive,
        default=20,
        metavar="N",
        help="so many of each probe's calls, the oldest (default: %(default)s)",
    )
    options.add_control(parser)
    options.add_json(parser)


def _thread_in_words(call: dict[str, Any]) -> str:
    thread = call["thread"]
    if not call["tid"]:
        return ""
    whose = f"{'' if call['is_in_thread'] else 'begun by '}thread {call['tid']}"
    if thread is None:
        return f"{whose}, which has ended"
    state = thread["state"] if call["is_in_thread"] else f"now {thread['state']}"
    return f"{whose} ({thread['comm']}) of process {thread['pid']}, {state}"


def _print_call(call: dict[str, Any]) -> None:
    labels = " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call["labels"].items())
    heading = (call["probe"], f"{call['age_seconds']:,.3f} s", labels, _thread_in_words(call))
    print_styled("  ".join(filter(None, heading)), "bold")
    for kind in ("kernel", "user") if call["thread"] else ():
        for depth, frame in enumerate(call["thread"][f"{kind}_stack"]):
            print(f"  {'' if depth else kind:<8}{printable(frame)}")


def main(arguments: argparse.Namespace) -> int:
    answer = ask_once(arguments.control, "pending", probe=arguments.probe, limit=arguments.limit)
    if arguments.json:
        print(json.dumps(answer, indent=2))
        return 0
    for call in answer["calls"]:
        _print_call(call)
    for probe, count in answer["pending"].items():
        if count > arguments.limit:
            print(f"{probe} has {count:,} pending calls; --limit shows more of them.")
    if not answer["calls"]:
        print("No timed call is under way.")
    return 0
