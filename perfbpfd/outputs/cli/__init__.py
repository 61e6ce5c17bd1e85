"""The command line: one file per command, imported only when that command runs.

Each command's module has `EXAMPLES`, `add_arguments(parser)` and `main(arguments)`, which returns the exit status.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from perfbpfd import __version__
from perfbpfd.base.errors import ConfigError, HostError, ProbeError
from perfbpfd.base.imports import defer_package
from perfbpfd.base.text import printable

SUMMARY = "Prometheus metrics about any kernel function, from a few lines of YAML."
COMMANDS = {
    "run": "run the daemon",
    "check": "validate a configuration and resolve it against this kernel",
    "doctor": "try each kind of hook on this host, and name the remedy for what fails",
    "list": "find functions, tracepoints and bundled probes",
    "top": "watch probes live, with a daemon or without",
    "status": "show each probe's state and books",
    "pending": "list the timed calls that are under way, with the stacks of their threads",
    "tail": "stream events, with a daemon or without",
    "profile": "write a probe's stacks as a flame graph, pprof or text, with a daemon or without",
    "reload": "make a running daemon read its configuration again",
    "programs": "list the BPF programs loaded on this host",
    "schema": "print the configuration's JSON Schema",
}
# What a shell reports for a process that SIGINT ended.
_EXIT_INTERRUPTED = 130
_EXAMPLES = """examples:
  perfbpfd list 'tcp_*connect'
  sudo perfbpfd top kprobe:tcp_connect
  sudo perfbpfd run --config probes.yaml"""


def _import_command(name: str) -> ModuleType:
    # Its HTTP server and client, which no command uses, would take 3 MB.
    defer_package("prometheus_client")
    # Imports make many objects and next to no garbage, so the collector need never look at them.
    gc.disable()
    try:
        return importlib.import_module(f"{__name__}.{name}")
    finally:
        gc.freeze()
        gc.enable()


def _describe(command: argparse.ArgumentParser, name: str) -> None:
    """Give a command's parser its description, its examples and its arguments."""
    module, summary = _import_command(name), COMMANDS[name]
    command.description = summary[0].upper() + summary[1:] + "."
    command.epilog = "examples:\n" + "\n".join(f"  {line}" for line in module.EXAMPLES)
    command.set_defaults(main=module.main)
    module.add_arguments(command)


def command_parser(name: str) -> argparse.ArgumentParser:
    """One command's definition, from which the package's manual page and completion are made."""
    command = argparse.ArgumentParser(f"perfbpfd {name}")
    _describe(command, name)
    return command


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """A parser that lists every command, but knows the arguments only of the one that `argv` names."""
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("perfbpfd", description=SUMMARY, epilog=_EXAMPLES, formatter_class=raw)
    parser.add_argument("--version", action="version", version=f"perfbpfd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=raw)
        if name in argv[:1]:
            _describe(command, name)
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """For `profile`, what follows `--` is a command to run."""
    end = argv.index("--") if "--" in argv and argv[0] == "profile" else len(argv)
    return _parser(argv).parse_args(argv[:end] or ["--help"], argparse.Namespace(command=[*argv[end + 1 :]]))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0 for success, 1 for a failure on this host, and 2 for a wrong configuration or usage."""
    argv = sys.argv[1:] if argv is None else argv
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    arguments = _parse(argv)
    try:
        status = int(arguments.main(arguments))
        sys.stdout.flush()
        return status
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2
    except ProbeError as error:
        print(error, file=sys.stderr)
        return 1
    except HostError as error:
        print(f"perfbpfd: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python flushes stdout again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
