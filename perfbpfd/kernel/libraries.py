"""Loading the system's shared libraries."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perfbpfd.base.errors import HostError


def load_library(file: str, how_to_install: str, loader: Callable[[str], ctypes.CDLL]) -> ctypes.CDLL:
    """Load a library, or raise HostError with what dlopen(3) says."""
    try:
        return loader(file)
    except OSError as error:
        raise HostError(f"{file.partition('.')[0]} cannot be loaded: {error}", how_to_install) from None


def declare(library: ctypes.CDLL, prototypes: Mapping[str, tuple[Any, Sequence[Any]]]) -> None:
    """Tell ctypes the type of each function's result, and those of its arguments."""
    for name, (result, arguments) in prototypes.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
