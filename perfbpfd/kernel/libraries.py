"""Loading the system's shared libraries."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perfbpfd.base.errors import HostError


def load_library(files: Sequence[str], how_to_install: str, loader: Callable[[str], ctypes.CDLL]) -> ctypes.CDLL:
    """Load the first of these versions of a library that is installed, or raise HostError with the reason."""
    library = files[0].partition(".")[0]
    for file in files:
        try:
            return loader(file)
        except OSError as error:
            # dlopen() gives no errno, only a message.
            is_missing = str(error).startswith(f"{file}: ") and str(error).endswith(os.strerror(errno.ENOENT))
            if not is_missing:
                remedy = "check the limits on memory and open files, or install it again"
                raise HostError(f"{library} cannot be loaded: {error}", remedy) from None
    raise HostError(f"{library} is missing", how_to_install)


def declare(library: ctypes.CDLL, prototypes: Mapping[str, tuple[Any, Sequence[Any]]]) -> None:
    """Tell ctypes the type of each function's result, and those of its arguments."""
    for name, (result, arguments) in prototypes.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
