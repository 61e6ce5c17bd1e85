"""The list of loads. A load is a function that takes a Rig, and yields rows for the probes that it names."""

from collections.abc import Callable
from dataclasses import dataclass

LOADS = {}


@dataclass(frozen=True)
class Load:
    """The loads of one `subject` run with the same probes attached."""

    run: Callable
    subject: str
    probes: tuple[str, ...]
    needs_database: bool


def load(*probes, needs_database=False):
    def register(function):
        LOADS[function.__name__] = Load(function, function.__module__, probes, needs_database)
        return function

    return register
