"""Options that several commands take."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from perfbpfd.base import quantities
from perfbpfd.outputs.daemon.control import default_path

# The daemon's own cache belongs to its user, so root must not load what is in it.
_CACHE_OF_COMMANDS = "/var/cache/perfbpfd-commands"


def seconds(text: str) -> float:
    """The type of an argument that is a time."""
    if not re.fullmatch(r"[0-9]{0,5}\.?[0-9]{1,5}", text) or float(text) < 0.05:
        raise argparse.ArgumentTypeError("give a number of seconds, from 0.05")
    return float(text)


def duration(text: str) -> float:
    """The type of an argument that is an age."""
    found = quantities.seconds_or_duration(text)
    if found is None:
        raise argparse.ArgumentTypeError("give a duration, such as 60s or 5m")
    return found


def positive(text: str) -> int:
    """The type of an argument that is a whole number, from 1."""
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError("give a whole number, from 1")
    return int(text)


def add_config(parser: argparse.ArgumentParser, default: str = "/etc/perfbpfd, else the bundled default set") -> None:
    parser.add_argument("--config", "-c", metavar="PATH", help=f"a file, or a folder of *.yaml (default: {default})")


def add_web_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--web.config.file", dest="web", metavar="PATH", help="overrides `web_config_file`")


def add_control(parser: argparse.ArgumentParser) -> None:
    help_text = "the daemon's control socket (default: %(default)s)"
    parser.add_argument("--control", metavar="PATH", default=default_path(), help=help_text)


def add_cache(parser: argparse.ArgumentParser, for_root: str | None = _CACHE_OF_COMMANDS) -> None:
    # systemd sets this variable, and separates several folders with colons.
    default = os.environ.get("CACHE_DIRECTORY", "").partition(":")[0] or (None if os.geteuid() else for_root)
    otherwise = f"; else for root {for_root}" if for_root else ""
    help_text = f"keep compiled programs here (default: $CACHE_DIRECTORY, if set{otherwise})"
    parser.add_argument("--cache-dir", metavar="DIR", type=Path, default=default, help=help_text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
