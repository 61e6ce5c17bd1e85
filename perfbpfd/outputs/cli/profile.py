"""`perfbpfd profile`: the stacks of one of a daemon's probes, or of a probe run for the moment."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfbpfd.base.errors import ConfigError, HostError, NoProfile, Problem
from perfbpfd.base.text import printable
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.terminal import progress
from perfbpfd.outputs.daemon.client import ask_for_window, ask_once
from perfbpfd.outputs.export import profile_transfer
from perfbpfd.outputs.export.profile import LOST, MERGED, OVERFLOW, TRUNCATED, Profile
from perfbpfd.outputs.export.profile_formats import FORMATS, Format
from perfbpfd.probes import catalog

EXAMPLES = (
    "sudo perfbpfd profile cpu_profile --seconds 30 -o cpu.html",
    "sudo perfbpfd profile syscall:fsync --latency --filter 'latency > 10ms' -o slow.pprof",
    "sudo perfbpfd profile uprobe:libc:malloc --pid 812 --sum arg0 --sample 100 --seconds 10",
    "sudo perfbpfd profile off_cpu --filter 'comm == make' -o build.html -- make",
)
_FOR_TARGETS = ("filter", "by", "latency", "sum", "pid", "sample", "stacks")
_PROGRESS_EVERY = 0.1
Look = Callable[[], Profile]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME|TARGET [options] [-- COMMAND]"
    parser.add_argument(
        "probe", metavar="NAME|TARGET", help="a probe of the daemon's; else a bundled probe, or SOURCE:TARGET"
    )
    parser.add_argument(
        "--seconds", type=options.seconds, metavar="N", help="for so long (default: while COMMAND runs; see the manual)"
    )
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        metavar="FILE",
        help="ending in .html, .pprof or .folded (default: folded, to stdout)",
    )
    parser.add_argument("--filter", metavar="FILTER", help="take only these hits")
    parser.add_argument("--by", action="append", default=[], metavar="EXPR", help="label by this; may repeat")
    weight = parser.add_mutually_exclusive_group()
    weight.add_argument("--latency", action="store_true", help="weigh by the time from entry to return")
    weight.add_argument("--sum", metavar="EXPR", help="weigh by this value")
    parser.add_argument("--pid", type=options.positive, metavar="PID", help="only this process")
    parser.add_argument("--sample", type=options.positive, metavar="N", help="take the stack of one hit in N")
    parser.add_argument("--stacks", choices=("user", "kernel"), help="only these (default: both)")
    options.add_cache(parser)
    options.add_control(parser)
    parser.set_defaults(histogram=None)


def _format_of(path: Path | None) -> Format:
    """Raises ConfigError or HostError, before any time is spent on a profile that could not be written."""
    if path is None:
        return FORMATS["folded"]
    fitting = [each for each in FORMATS.values() if path.name.lower().endswith(each.endings)]
    if not fitting:
        endings = ", ".join(ending for each in FORMATS.values() for ending in each.endings)
        raise ConfigError([Problem(f"the ending of {path} names no format", f"use one of: {endings}")])
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise HostError(f"cannot write {path}", "name a file in a folder that you may write")
    return fitting[0]


def _wait(seconds: float | None, command: list[str]) -> int:
    """Until the time is over, the command has ended or the user presses Ctrl-C. Returns the command's status."""
    began = time.monotonic()
    if not (seconds or command):
        print("profiling until Ctrl-C", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(subprocess.Popen(command)) if command else None
        except OSError as error:
            raise HostError(f"cannot run {command[0]}: {error.strerror}") from None
        # A command has the terminal to itself.
        update = (lambda _: None) if child else stack.enter_context(progress("profiling"))
        with contextlib.suppress(KeyboardInterrupt):
            while (left := began + (seconds or math.inf) - time.monotonic()) > 0:
                if child and child.poll() is not None:
                    return child.returncode
                update(f"profiling: {time.monotonic() - began:.0f} s" + (f" of {seconds:g}" if seconds else ""))
                time.sleep(min(left, _PROGRESS_EVERY))
        if child:
            child.terminate()
    return 0


def _wait_and_warn(arguments: argparse.Namespace) -> None:
    if status := _wait(arguments.seconds, arguments.command):
        print(printable(f"warning: {arguments.command[0]} ended with status {status}"), file=sys.stderr)


def _record(look: Look, arguments: argparse.Namespace) -> Profile:
    before = look()
    _wait_and_warn(arguments)
    return look().since(before)


def _of_daemons_probe(arguments: argparse.Namespace, format_: Format) -> Profile:
    """The daemon takes the difference itself, and then trims it to what the format has room for."""
    request = {"probe": arguments.probe, "format": format_.name}
    if arguments.seconds or arguments.command:
        answer = ask_for_window(arguments.control, "profile", lambda: _wait_and_warn(arguments), **request)
    else:
        answer = ask_once(arguments.control, "profile", **request)
    return profile_transfer.load(answer["profile"])


def _probe_options(arguments: argparse.Namespace) -> dict[str, Any]:
    from perfbpfd.outputs.cli.targets import measure_options, split_target
    from perfbpfd.probes.sources import sources

    is_in_user_code = sources()[split_target(arguments.probe)[0]].is_in_user_code
    stacks = arguments.stacks or (["user"] if is_in_user_code else ["user", "kernel"])
    given = {"sample": arguments.sample, "only": None if arguments.pid is None else {"pid": arguments.pid}}
    return {
        "profile": stacks,
        **measure_options(arguments),
        **{name: value for name, value in given.items() if value is not None},
    }


def _of_temporary_probe(arguments: argparse.Namespace) -> Profile:
    """Run the target without a daemon, and take its profile."""
    # Asking a daemon needs none of these imports.
    from perfbpfd.outputs.cli.targets import config_of
    from perfbpfd.outputs.cli.temporary import temporary_probes

    config = config_of([arguments.probe], None, arguments.by, arguments.filter, _probe_options(arguments))
    with temporary_probes(config, arguments.cache_dir, warns=True) as engine:
        try:
            profile = _record(lambda: engine.profile(config.probes[0].name), arguments)
        except NoProfile as error:
            raise HostError(str(error)) from None
        [probe] = engine.snapshot().probes
    if unseen := sum(probe.lost.values()) + probe.books.get("missed", 0):
        print(f"{unseen:,} hits were lost or skipped, and are not in the profile", file=sys.stderr)
    return profile


def _is_the_daemons(arguments: argparse.Namespace) -> bool:
    """Whether to ask a daemon. A bundled probe that it runs without a profile is run once more."""
    if ":" in arguments.probe or any(getattr(arguments, name) for name in _FOR_TARGETS):
        return False
    try:
        probes = ask_once(arguments.control, "status")["probes"]
    except HostError:
        return False
    is_bundled = arguments.probe in catalog.bundled()
    return any(each["name"] == arguments.probe and (each.get("has_profile") or not is_bundled) for each in probes)


def _summary(profile: Profile) -> str:
    weights = profile.weights()
    total = sum(weights.values())
    if not total:
        return "no hits"
    amiss = {
        "lost": weights.get(LOST, 0),
        "in the overflow": weights.get(OVERFLOW, 0),
        "truncated": sum(weight for (_, frames), weight in weights.items() if frames[0] == TRUNCATED),
        "merged": sum(weight for (_, frames), weight in weights.items() if frames[-1] == MERGED),
    }
    shares = (f"{weight / total:.1%} {what}" for what, weight in amiss.items() if weight)
    unit = "" if profile.unit == "count" else f" {profile.unit}"
    return ", ".join((f"a weight of {total:,}{unit}", f"stacks: {len(weights):,}", *shares))


def main(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    format_, command = _format_of(arguments.output), arguments.command
    if command and not shutil.which(command[0]):
        raise HostError(f"cannot run {command[0]}: there is no such program")

    if not _is_the_daemons(arguments):
        profile = format_.fitted(_of_temporary_probe(arguments))
    else:
        profile = _of_daemons_probe(arguments, format_)
    if arguments.output is None:
        sys.stdout.buffer.writelines(format_.pieces(profile))
    else:
        try:
            with arguments.output.open("wb") as file:
                file.writelines(format_.pieces(profile))
        except OSError as error:
            raise HostError(f"cannot write {arguments.output}: {error.strerror}") from None
    print(printable(f"{arguments.output or profile.probe}: {_summary(profile)}"), file=sys.stderr)
    return 0
