"""The files that one load of the configuration reads.

Each is read and held once, however many probes name it. Each also gets a stamp just before it is read, by which
`--watch-config` notices any later change, even one during that very load.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from perfbpfd.base.errors import Problem

T = TypeVar("T")


@dataclass
class Reading:
    """What one load has read so far."""

    # By the path of each file and folder that it looked for.
    stamps: dict[str, Hashable] = field(default_factory=dict)
    # What `read` and `once` have returned.
    results: dict[Hashable, Any] = field(default_factory=dict)
    # How many values its YAML files have.
    values: int = 0


_CURRENT: ContextVar[Reading] = ContextVar("reading")


def current() -> Reading:
    """The reading that is under way. Outside `one_reading`, nothing is remembered."""
    return _CURRENT.get(None) or Reading()


@contextlib.contextmanager
def one_reading() -> Iterator[Reading]:
    """Make all that is read inside part of one reading: the one under way, or else a new one."""
    token = _CURRENT.set(current())
    try:
        yield current()
    finally:
        _CURRENT.reset(token)


def yaml_files(folder: str) -> list[str]:
    """The paths of the folder's files that belong to a configuration. Raises OSError."""
    visible = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    return [os.path.join(folder, name) for name in visible if name.lower().endswith((".yaml", ".yml"))]


def stamp(path: str) -> Hashable:
    """A value that changes with a file, or with a folder's list of YAML files. It is None if there is neither."""
    try:
        if os.path.isdir(path):
            return tuple(yaml_files(path))
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def note(path: str) -> Hashable:
    """Note that the configuration depends on a path, before looking at what is there. Returns its first stamp."""
    return current().stamps.setdefault(path, stamp(path))


def read(path: str, most: int) -> bytes:
    """A file's content, or one byte more than `most` if it is longer. Raises OSError."""
    results, key = current().results, (note(path) or path, most)
    if key not in results:
        with open(path, "rb") as file:
            results[key] = file.read(most + 1)
    content: bytes = results[key]
    return content


def once(function: Callable[..., T], *arguments: Hashable) -> T:
    """What the function returns for these arguments, or raises. It is worked out once in a reading."""
    results, key = current().results, (function, arguments)
    if key not in results:
        try:
            results[key] = function(*arguments)
        except (Problem, ValueError) as error:
            results[key] = error
    result: T | Exception = results[key]
    if isinstance(result, Exception):
        raise result
    return result
