"""Building and running the C programs of workloads/."""

from __future__ import annotations

import subprocess
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "workloads"


def build(name: str, folder: Path, *options: str) -> Path:
    """A copy for this measurement alone, so that a uprobe on it sees nobody else's calls."""
    program = folder / name
    compiler = ["gcc", "-O1", "-Wall", "-Werror", "-pthread", *options]
    subprocess.run([*compiler, "-o", program, SOURCES / f"{name}.c"], check=True)
    return program


def run(program: Path, *arguments: object) -> list[list[float]]:
    """The numbers that it prints, by line."""
    output = subprocess.check_output([program, *map(str, arguments)], text=True)
    return [[float(word) for word in line.split()] for line in output.splitlines()]
