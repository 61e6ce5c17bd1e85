"""`perfbpfd top`"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from perfbpfd import catalog
from perfbpfd.base.errors import ConfigError, HostError, Problem
from perfbpfd.base.loop import Worker
from perfbpfd.cli import options
from perfbpfd.cli.terminal import console, progress, show
from perfbpfd.cli.top_view import render
from perfbpfd.config.spec import Config
from perfbpfd.daemon.control import ask_once
from perfbpfd.export.summary import summarize

EXAMPLES = (
    "sudo perfbpfd top                             # the running daemon",
    "sudo perfbpfd top 'kprobe:tcp_*'              # calls by function",
    "sudo perfbpfd top syscall:fsync --latency --by comm",
    "sudo perfbpfd top block_io_duration           # a bundled probe",
    "sudo perfbpfd top --config probes.yaml",
)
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


def _word(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[-48:]


def config_of(arguments: argparse.Namespace) -> Config:
    from perfbpfd.config.load import load, load_text
    from perfbpfd.config.names import name_problem
    from perfbpfd.sources import sources

    if arguments.config and arguments.targets:
        raise ConfigError([Problem("give targets or --config, not both")])
    if arguments.config:
        return load(arguments.config)
    include = [target for target in arguments.targets if target in catalog.bundled()]
    labels: dict[str, str] = {}
    for expr in arguments.by:
        # Named after the last field or term that it mentions.
        name = "".join(re.findall(r"(?<!\w)_*([A-Za-z]\w*)(?![\w(])", re.sub(r"\.as\(.*?\)", "", expr))[-1:])
        labels[name if name and name not in labels else f"by{len(labels) + 1}"] = expr
    probes: dict[str, Any] = {}
    for target in arguments.targets:
        source, _, rest = target.partition(":") if target.partition(":")[0] in sources() else ("kprobe", "", target)
        probe = {"labels": {**({"function": "function"} if re.search(r"[*?\[]", rest) else {}), **labels}}
        probe = {name: value for name, value in {**probe, "filter": arguments.filter}.items() if value}
        name = target if target in include else _word(rest.rpartition(":")[2]) or source
        if target not in include:
            name = f"{source}_{name}" if name_problem(name, None) or name in (*probes, *include) else name
            probe |= {source: rest, **({"latency": {}} if arguments.latency else {})}
        probes[name] = probe
    try:
        return load_text(json.dumps({"include": include, "probes": probes}, ensure_ascii=False))
    except ConfigError as error:
        raise ConfigError(Problem(problem.message, *problem.hints) for problem in error.problems) from None


@contextlib.contextmanager
def _for_the_moment(arguments: argparse.Namespace) -> Iterator[Look]:
    from perfbpfd.daemon.daemon import Daemon, Options

    config = config_of(arguments)
    logging.getLogger("perfbpfd").addHandler(logging.NullHandler())
    # Only names in BPF code need the inventory.
    names_code = any("ksym(" in str(expr) for spec in config.probes for expr in spec.expressions())
    config = replace(config, inventory=names_code, event_log="")
    daemon = Daemon(Options(lambda: config, cache=arguments.cache_dir, serve=False))
    running = Worker("daemon").submit(daemon.run)

    def wait_until(condition: Callable[[], bool]) -> None:
        with progress(daemon.progress) as update:
            while not (condition() or running.done()):
                update(daemon.progress)
                time.sleep(0.05)

    def look() -> dict[str, Any]:
        snapshot = daemon.snapshot()
        if snapshot is None:
            raise HostError("the probes do not answer")
        return summarize(snapshot)

    try:
        wait_until(lambda: daemon.ready)
        if not running.done():
            probes = look()["probes"]
            if probes and all(probe["state"] == "failed" for probe in probes):
                print("\n".join(probe["cause"] for probe in probes), file=sys.stderr)
                raise SystemExit(1)
            yield look
    finally:
        daemon.stop()
        wait_until(lambda: False)
        running.result()


def _watch(look: Look, arguments: argparse.Namespace) -> None:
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
        with _for_the_moment(arguments) as look:
            _watch(look, arguments)
    else:
        _watch(lambda: ask_once(arguments.control, "status"), arguments)
    return 0
