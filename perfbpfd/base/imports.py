"""Using a few modules of a large package, without the memory and the time that all of it takes."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys


def defer_package(package_name: str) -> None:
    """Let a package's modules be imported without its __init__. That runs once someone asks for a name from it."""
    spec = None if package_name in sys.modules else importlib.util.find_spec(package_name)
    if spec is None or spec.loader is None:
        return
    package, execute = importlib.util.module_from_spec(spec), spec.loader.exec_module

    def look_up(name: str) -> object:
        if importlib.machinery.PathFinder.find_spec(name, package.__path__):
            return importlib.import_module(f"{package_name}.{name}")
        del vars(package)["__getattr__"]
        execute(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = look_up
    sys.modules[package_name] = package
