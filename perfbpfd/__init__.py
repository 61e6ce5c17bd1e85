"""Prometheus metrics about any kernel function, from a few lines of YAML."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfbpfd.base.errors import ConfigError, FailedAfterChange, HostError, ProbeError, Stopped
    from perfbpfd.running.engine.engine import Engine

__version__ = "0.2.0"
__all__ = ["ConfigError", "Engine", "FailedAfterChange", "HostError", "ProbeError", "Stopped"]


def __getattr__(name: str) -> Any:
    """Import the public names when they are first used, so that a command which needs none starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".running.engine.engine" if name == "Engine" else ".base.errors"
    return getattr(importlib.import_module(module, __name__), name)
