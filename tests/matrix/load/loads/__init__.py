"""The loads, by subject. Importing a module adds its loads to the list, and they run in that order."""

from tests.matrix.load.loads import (
    calls,
    cpu,
    files,
    memory,
    network,
    outstanding,
    postgresql,
    processes,
    requests,
    storage,
)
from tests.matrix.load.registry import LOADS

__all__ = [
    "LOADS",
    "calls",
    "cpu",
    "files",
    "memory",
    "network",
    "outstanding",
    "postgresql",
    "processes",
    "requests",
    "storage",
]
