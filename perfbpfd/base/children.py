"""Starting Python in a child process."""

from __future__ import annotations

import sys
from pathlib import Path


def python_command(statements: str) -> list[str]:
    """The command that runs these statements with this process's modules, and nothing from its environment."""
    folders = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
    options = ["-I", "-S", *(["-B"] if sys.dont_write_bytecode else [])]
    return [sys.executable, *options, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {statements}", *folders]
