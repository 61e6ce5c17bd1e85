"""`perfbpfd profile`: the stacks of one of a daemon's probes, or of a probe run for the moment."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from perfbpfd.base.errors import ConfigError, HostError, NoProfile, Problem
from perfbpfd.base.text import printable
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.command import Command
from perfbpfd.outputs.cli.terminal import progress
from perfbpfd.outputs.daemon.client import ask_for_window, ask_once
from perfbpfd.outputs.export import profile_transfer
from perfbpfd.outputs.export.profile import LOST, MERGED, OVERFLOW, TRUNCATED, Profile
from perfbpfd.outputs.export.profile_formats import FORMATS, Format
from perfbpfd.probes import catalog

if TYPE_CHECKING:
    from perfbpfd.outputs.cli.command_cgroup import CommandCgroup

EXAMPLES = (
    "sudo perfbpfd profile --seconds 30 -o cpu.html",
    "sudo perfbpfd profile --unit api.service --seconds 30 -o api.html",
    "sudo perfbpfd profile syscall:fsync --latency --filter 'latency > 10ms' -o slow.pprof",
    "sudo perfbpfd profile uprobe:libc:malloc --pid 812 --sum arg0 --sample 100 --seconds 10",
    "sudo perfbpfd profile heap --pid 812 --seconds 60 -o leak.html",
    "sudo perfbpfd profile off_cpu -o build.html -- make",
)
_FOR_TARGETS = ("filter", "by", "latency", "sum", "sample", "stacks")
_PROGRESS_EVERY = 0.1
Look = Callable[[], Profile]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [NAME|TARGET] [options] [-- COMMAND]"
    parser.add_argument(
        "probe",
        nargs="?",
        default="cpu_profile",
        metavar="NAME|TARGET",
        help="a probe of the daemon's; else a bundled probe, or SOURCE:TARGET (default: %(default)s)",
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
    parser.add_argument(
        "--older", type=options.duration, default=0.0, metavar="AGE", help="of what is outstanding, only what is so old"
    )
    parser.add_argument("--filter", metavar="FILTER", help="take only these hits")
    parser.add_argument("--by", action="append", default=[], metavar="EXPR", help="label by this; may repeat")
    weight = parser.add_mutually_exclusive_group()
    weight.add_argument("--latency", action="store_true", help="weigh by the time from entry to return")
    weight.add_argument("--sum", metavar="EXPR", help="weigh by this value")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--pid", type=options.positive, metavar="PID", help="only this process, without its children")
    scope.add_argument("--unit", metavar="UNIT", help="only the processes of this systemd unit")
    scope.add_argument("--all", action="store_true", help="every process (default: only COMMAND and its children)")
    parser.add_argument("--sample", type=options.positive, metavar="N", help="take the stack of one hit in N")
    parser.add_argument("--stacks", choices=("user", "kernel"), help="only these (default: both)")
    options.add_config(parser, "none; with one, NAME is a probe in it")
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


def _wait(seconds: float | None, command: Command | None) -> None:
    """Until the time is over, the command has ended or the user presses Ctrl-C."""
    if not (seconds or command):
        print("profiling until Ctrl-C", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        # A command has the terminal to itself.
        update = (lambda _: None) if command else stack.enter_context(progress("profiling"))
        with contextlib.suppress(KeyboardInterrupt):
            if command:
                command.start()
            began = time.monotonic()
            while (left := began + (seconds or math.inf) - time.monotonic()) > 0:
                if command and (status := command.status()) is not None:
                    if status:
                        print(printable(f"warning: {command.name} ended with status {status}"), file=sys.stderr)
                    return
                update(f"profiling: {time.monotonic() - began:.0f} s" + (f" of {seconds:g}" if seconds else ""))
                time.sleep(min(left, _PROGRESS_EVERY))


def _record(look: Look, arguments: argparse.Namespace, command: Command | None, is_outstanding: bool) -> Profile:
    """The profile of the time that the user has asked for.

    For `outstanding` that is all that the new probe holds at the end. A difference would hide what was replaced.
    """
    before = None if is_outstanding else look()
    _wait(arguments.seconds, command)
    return look() if before is None else look().since(before)


def _follows_command(arguments: argparse.Namespace) -> bool:
    """Whether the command limits the profile. Beside another choice of processes, it only sets the time."""
    return bool(arguments.command) and not (arguments.all or arguments.pid or arguments.unit is not None)


def _has_ended(arguments: argparse.Namespace, command: Command | None) -> bool:
    """Whether the process or the command to which the profile is limited no longer runs."""
    from perfbpfd.host.processes import is_alive

    if arguments.pid:
        return not is_alive(arguments.pid)
    return command is not None and _follows_command(arguments) and command.status() is not None


def _of_temporary_probe(arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> Profile:
    """Run the target without a daemon, and take its profile."""
    # Asking a daemon needs none of these imports.
    from perfbpfd.outputs.cli.command_cgroup import CommandCgroup
    from perfbpfd.outputs.cli.profile_probe import config_for
    from perfbpfd.outputs.cli.temporary import temporary_probes
    from perfbpfd.outputs.export.verdict import what_is_missing

    cgroup = cleanup.enter_context(contextlib.closing(CommandCgroup())) if _follows_command(arguments) else None
    config = config_for(arguments, cgroup.path if cgroup else None)
    spec, command = config.probes[0], _held_command(arguments, cgroup, cleanup)
    with temporary_probes(config, arguments.cache_dir, warns=True) as engine:
        try:
            look = functools.partial(engine.profile, spec.name, arguments.older)
            profile = _record(look, arguments, command, is_outstanding=spec.outstanding is not None)
        except NoProfile as error:
            raise HostError(str(error)) from None
        [probe] = engine.snapshot().probes
    if spec.outstanding and not profile.weights() and _has_ended(arguments, command):
        problem = "the process has ended, and what it held has gone with it"
        raise HostError(problem, "take the profile while it runs, with a shorter --seconds")
    if missing := "; ".join(what_is_missing(probe)):
        print(f"warning: the profile may lack hits: {missing}", file=sys.stderr)
    if command and command.has_left_cgroup:
        problem = f"{command.name} or a child of it moved to another cgroup, where its hits could not be counted"
        raise HostError(problem, "run perfbpfd inside that cgroup, or name its unit with --unit")
    return profile


def _of_daemon(arguments: argparse.Namespace, format_: Format, cleanup: contextlib.ExitStack) -> Profile:
    """The daemon takes the difference itself, and then trims it to what the format has room for."""
    request = {"probe": arguments.probe, "format": format_.name, "older": arguments.older}
    command = _held_command(arguments, None, cleanup)
    if arguments.seconds or command:
        answer = ask_for_window(arguments.control, "profile", lambda: _wait(arguments.seconds, command), **request)
    else:
        answer = ask_once(arguments.control, "profile", **request)
    return profile_transfer.load(answer["profile"])


def _held_command(
    arguments: argparse.Namespace, cgroup: CommandCgroup | None, cleanup: contextlib.ExitStack
) -> Command | None:
    """The command, if there is one, ready to start. `cleanup` stops it."""
    return cleanup.enter_context(contextlib.closing(Command(arguments.command, cgroup))) if arguments.command else None


def _is_the_daemons(arguments: argparse.Namespace) -> bool:
    """Whether to ask a daemon. Raises ConfigError if only that has the probe, and the options would change it.

    A bundled probe that the daemon runs without a profile, or that the options change, is run once more.
    """
    is_limited = arguments.pid or arguments.unit is not None or _follows_command(arguments)
    is_changed, is_bundled = is_limited or _options_for_targets(arguments), arguments.probe in catalog.bundled()
    if ":" in arguments.probe or arguments.config or (is_bundled and is_changed):
        return False
    try:
        probes = {each["name"]: each for each in ask_once(arguments.control, "status")["probes"]}
    except HostError:
        return False
    if arguments.probe not in probes:
        return False
    if is_changed:
        message = f"{arguments.probe} is a probe of the daemon's, which cannot be limited or changed from here"
        hints = (
            "to limit a copy of it, name the daemon's configuration with --config",
            "for all its hits while a COMMAND runs, give --all",
            f"for a kernel function of that name, write kprobe:{arguments.probe}",
        )
        raise ConfigError([Problem(message, *hints)])
    return bool(probes[arguments.probe].get("has_profile")) or not is_bundled


def _options_for_targets(arguments: argparse.Namespace) -> list[str]:
    """Those given options that say what the probe is."""
    return [f"--{name}" for name in _FOR_TARGETS if getattr(arguments, name)]


def _treat_signals_as_ctrl_c() -> None:
    """Have the signals that would end this process end the profile. One that is ignored, as by nohup, stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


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


def _write(profile: Profile, format_: Format, path: Path | None) -> None:
    if path is None:
        sys.stdout.buffer.writelines(format_.pieces(profile))
    else:
        try:
            with path.open("wb") as file:
                file.writelines(format_.pieces(profile))
        except OSError as error:
            raise HostError(f"cannot write {path}: {error.strerror}") from None
    print(printable(f"{path or profile.probe}: {_summary(profile)}"), file=sys.stderr)


def main(arguments: argparse.Namespace) -> int:
    _treat_signals_as_ctrl_c()
    format_, command = _format_of(arguments.output), arguments.command
    if command and not shutil.which(command[0]):
        raise HostError(f"cannot run {command[0]}: there is no such program")
    if arguments.config and (given := _options_for_targets(arguments)):
        raise ConfigError([Problem(f"{given[0]} does not go with --config", "change the probe in its file")])
    with contextlib.ExitStack() as cleanup:
        if _is_the_daemons(arguments):
            profile = _of_daemon(arguments, format_, cleanup)
        else:
            profile = format_.fitted(_of_temporary_probe(arguments, cleanup))
        _write(profile, format_, arguments.output)
    return 0
