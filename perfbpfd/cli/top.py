"""`perfbpfd top`: live rates, totals and quantiles, of a running daemon or of probes run for the moment."""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import json
import logging
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from perfbpfd.base.errors import ConfigError, ProbeState, Problem
from perfbpfd.base.worker import Worker
from perfbpfd.cli import options
from perfbpfd.cli.terminal import console, progress, show
from perfbpfd.cli.top_view import render
from perfbpfd.daemon.client import ask_once
from perfbpfd.export.summary import summarize

if TYPE_CHECKING:
    from perfbpfd.engine.engine import Engine

EXAMPLES = (
    "sudo perfbpfd top                             # the running daemon",
    "sudo perfbpfd top 'kprobe:tcp_*'              # calls by function",
    "sudo perfbpfd top syscall:fsync --latency --by comm",
    "sudo perfbpfd top block_io_duration           # a bundled probe",
    "sudo perfbpfd top --config probes.yaml",
)
_PROGRESS_EVERY = 0.05
# Returns the present summary of the probes that are watched.
Look = Callable[[], dict[str, Any]]


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,5}\.?[0-9]{1,5}", text) or float(text) < 0.05:
        raise argparse.ArgumentTypeError("give a number of seconds, from 0.05")
    return float(text)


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
    parser.add_argument(
        "--interval", "-i", type=_seconds, default=1.0, metavar="SECONDS", help="between updates (default: 1)"
    )
    parser.add_argument("--count", "-n", type=int, metavar="N", help="stop after N updates")
    options.add_cache(parser)
    options.add_control(parser)
    options.add_json(parser)


def _run_with_progress(engine: Engine, job: Callable[[], None]) -> None:
    """Run a slow job of the Engine's while showing what it is busy with."""
    done = Worker("top").submit(job)
    with progress(engine.progress) as update:
        while not concurrent.futures.wait([done], _PROGRESS_EVERY).done:
            update(engine.progress)
        done.result()


@contextlib.contextmanager
def _temporary_probes(arguments: argparse.Namespace) -> Iterator[Look]:
    """Run the probes that the command line names, with no daemon. Watching a daemon needs none of these imports."""
    from perfbpfd.cli.targets import config_of
    from perfbpfd.engine.engine import Engine

    config = config_of(arguments)
    logging.getLogger("perfbpfd").addHandler(logging.NullHandler())
    # Only names in BPF code need the inventory.
    names_code = any("ksym(" in str(expr) for spec in config.probes for expr in spec.expressions())
    engine = Engine(arguments.cache_dir)
    try:
        _run_with_progress(engine, lambda: engine.apply(replace(config, inventory=names_code, event_log="")))
        probes = engine.snapshot().probes
        if probes and all(probe.state is ProbeState.FAILED for probe in probes):
            print("\n".join(probe.cause for probe in probes), file=sys.stderr)
            raise SystemExit(1)
        yield lambda: summarize(engine.snapshot())
    finally:
        _run_with_progress(engine, engine.close)


def _watch(look: Look, arguments: argparse.Namespace) -> None:
    """Show a frame at each interval: in place on a terminal, and one after another elsewhere."""
    from rich.live import Live

    with contextlib.ExitStack() as stack:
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
    if not arguments.targets and (arguments.by or arguments.filter or arguments.latency):
        raise ConfigError(
            [Problem("--by, --filter and --latency need a target", "for example: top syscall:fsync --latency")]
        )
    if arguments.targets or arguments.config:
        with _temporary_probes(arguments) as look:
            _watch(look, arguments)
    else:
        _watch(lambda: ask_once(arguments.control, "status"), arguments)
    return 0
