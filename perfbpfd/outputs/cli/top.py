"""`perfbpfd top`: live rates, totals and quantiles, of a running daemon or of probes run for the moment."""

from __future__ import annotations

import argparse
import contextlib
import json
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

from perfbpfd.base.errors import PRIVILEGE_REMEDY, ConfigError, HostError, Problem
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.terminal import console, show
from perfbpfd.outputs.cli.top_view import render
from perfbpfd.outputs.daemon.client import ask_once
from perfbpfd.outputs.export.summary import summarize

EXAMPLES = (
    "sudo perfbpfd top                             # the running daemon",
    "sudo perfbpfd top 'kprobe:tcp_*'              # calls by function",
    "sudo perfbpfd top syscall:fsync --latency --by comm",
    "sudo perfbpfd top syscall:read --filter 'retval > 0' --sum retval --by comm",
    "sudo perfbpfd top block_io_duration           # a bundled probe",
    "sudo perfbpfd top --cost                      # with each probe's time per hit",
    "sudo perfbpfd top --config probes.yaml",
)
_FOR_TARGETS = ("by", "filter", "latency", "sum", "histogram")
# Returns the present summary of the probes that are watched.
Look = Callable[[], dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help="SOURCE:TARGET, a kernel function, or a bundled probe"
    )
    options.add_config(parser, "watch the running daemon")
    parser.add_argument(
        "--by", action="append", default=[], metavar="EXPR", help="label each TARGET by this; may repeat"
    )
    parser.add_argument("--filter", metavar="FILTER", help="record only these hits of each TARGET")
    parser.add_argument("--latency", action="store_true", help="time each TARGET from entry to return")
    parser.add_argument("--sum", metavar="EXPR", help="add up this value of each TARGET")
    parser.add_argument("--histogram", metavar="EXPR", help="show how this value of each TARGET is distributed")
    parser.add_argument(
        "--interval", "-i", type=options.seconds, default=1.0, metavar="SECONDS", help="between updates (default: 1)"
    )
    parser.add_argument("--count", "-n", type=options.positive, metavar="N", help="stop after N updates")
    parser.add_argument(
        "--cost", action="store_true", help="show each probe's time per hit; meanwhile all BPF programs are timed"
    )
    options.add_cache(parser)
    options.add_control(parser)
    options.add_json(parser)


def _watch_temporary_probes(arguments: argparse.Namespace) -> None:
    """Run the targets without a daemon, and show them."""
    # Watching a daemon needs none of these imports.
    from perfbpfd.outputs.cli.targets import config_of, measure_options
    from perfbpfd.outputs.cli.temporary import temporary_probes

    config = config_of(arguments.targets, arguments.config, arguments.by, arguments.filter, measure_options(arguments))
    with temporary_probes(config, arguments.cache_dir) as engine:
        _watch(lambda: summarize(engine.snapshot(), engine.run_times() if arguments.cost else None), arguments)


def _timing_programs() -> Handle:
    """Have the kernel time every BPF program of the host, until the handle is closed or this process ends."""
    try:
        return bpf.enable_run_time_statistics()
    except PermissionError:
        raise HostError("--cost may not have the kernel time its programs", PRIVILEGE_REMEDY) from None


def _watch(look: Look, arguments: argparse.Namespace) -> None:
    """Show a frame at each interval: in place on a terminal, and one after another elsewhere."""
    from rich.live import Live

    with contextlib.ExitStack() as stack:
        if arguments.cost:
            stack.enter_context(_timing_programs())
        before, count = look(), 0
        live = None
        if sys.stdout.isatty() and not arguments.json:
            live = stack.enter_context(
                Live(render(before, before, *shutil.get_terminal_size()), console=console(), auto_refresh=False)
            )
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        while count != arguments.count:
            time.sleep(arguments.interval)
            now = look()
            if live:
                live.update(render(now, before, *shutil.get_terminal_size()), refresh=True)
            elif arguments.json:
                print(json.dumps(now), flush=True)
            else:
                show(render(now, before, console().width, 40))
                print(flush=True)
            before, count = now, count + 1


def main(arguments: argparse.Namespace) -> int:
    if not arguments.targets and any(getattr(arguments, name) for name in _FOR_TARGETS):
        flags = ", ".join(f"--{name}" for name in _FOR_TARGETS if getattr(arguments, name))
        raise ConfigError([Problem(f"with {flags}, you need a target", "for example: top syscall:fsync --latency")])
    if arguments.targets or arguments.config:
        _watch_temporary_probes(arguments)
    else:
        _watch(lambda: ask_once(arguments.control, "status", cost=arguments.cost), arguments)
    return 0
