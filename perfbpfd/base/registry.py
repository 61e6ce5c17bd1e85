"""Finds the sources, measures and decoders, so that a new one is just a new file."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any


def discover(package: str, attribute: str) -> dict[str, Any]:
    """By name, everything that a module of the package lists under `attribute`."""
    found = {}
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        for item in getattr(importlib.import_module(f"{package}.{module.name}"), attribute, ()):
            found[item.name] = item
    return found
