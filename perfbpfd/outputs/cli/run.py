"""`perfbpfd run`: the daemon."""

from __future__ import annotations

import argparse
import contextlib
import logging
import signal
import sys

from perfbpfd.base.errors import Problem
from perfbpfd.base.heap import keep_heap_small
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.daemon.daemon import Daemon, Options
from perfbpfd.outputs.daemon.log_output import LogHandler
from perfbpfd.probes.config.address import parse_address
from perfbpfd.probes.config.load import load

EXAMPLES = ("sudo perfbpfd run", "sudo perfbpfd run --config probes.yaml --listen :19435")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1)


def _address(text: str) -> tuple[str, int]:
    try:
        return parse_address(text)
    except Problem as problem:
        raise argparse.ArgumentTypeError("; ".join(problem.cause.split("\n  "))) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--listen", metavar="HOST:PORT", type=_address, help="overrides `listen` (default: 127.0.0.1:19435)"
    )
    options.add_cache(parser, for_root=None)
    parser.add_argument("--control", metavar="PATH", help="the control socket (default: /run/perfbpfd/control.sock)")
    options.add_web_config(parser)
    parser.add_argument("--watch-config", action="store_true", help="reload when a file of the configuration changes")


def main(arguments: argparse.Namespace) -> int:
    # Until there is a daemon to tell, a stop needs no cleaning up, and the rest can wait.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_BLOCK, _OTHER_SIGNALS)
    keep_heap_small()
    with contextlib.closing(LogHandler()) as handler:
        logging.getLogger("perfbpfd").addHandler(handler)
        logging.getLogger("perfbpfd").setLevel(logging.INFO)
        daemon = Daemon(
            Options(
                load=lambda: load(arguments.config, arguments.web),
                listen=arguments.listen,
                cache=arguments.cache_dir,
                control=arguments.control,
                watches_config=arguments.watch_config,
            )
        )
        # A signal may reach any thread, but its handler runs only once the main one wakes.
        signal.set_wakeup_fd(daemon.loop.waker, warn_on_full_buffer=False)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: daemon.stop())
        signal.signal(signal.SIGHUP, lambda *_: daemon.reload())
        signal.signal(signal.SIGUSR1, lambda *_: daemon.reopen_event_log())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _OTHER_SIGNALS)
        daemon.run()
    return 0
