"""`perfbpfd schema`: prints the JSON Schema of a configuration file, for editors."""

from __future__ import annotations

import argparse
import json

from perfbpfd.probes.config.top_level import json_schema

EXAMPLES = ("perfbpfd schema > perfbpfd.schema.json",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: this command has no arguments."""


def main(arguments: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=1))
    return 0
