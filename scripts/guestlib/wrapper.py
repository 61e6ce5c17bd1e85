"""What the scripts share that run a command with a program of another suite."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

from guestlib.archive import parse_suites
from guestlib.host import GuestError, say


def run_with(description: str, variables_for: Callable[[tuple[str, ...]], dict[str, str]]) -> int:
    """Become the command on the command line, with the variables that lead to the program. Returns if that fails."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=parse_suites, help="such as trixie or sid")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="COMMAND")
    options = parser.parse_args()
    try:
        os.environ.update(variables_for(options.suite))
        os.execvp(options.command[0], options.command)
    except GuestError as error:
        say(str(error))
        return error.status
    except OSError as error:
        say(f"{error.filename or options.command[0]}: {error.strerror}")
        return 127
