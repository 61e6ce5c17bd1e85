"""Finds the sources, measures and decoders, so that a new one is just a new file."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any


def discover(package: str, attribute: str) -> dict[str, Any]:
    """Import every module of the package, and collect by name the items that each lists in `attribute`."""
    found = {}
    for entry in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{entry.name}")
        for item in getattr(module, attribute, ()):
            found[item.name] = item
    return found
