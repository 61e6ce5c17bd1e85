"""Printers as JSON, so that an arena's keys can still be printed by a later release.

A printer's `kind` and the names of its fields are part of the restart state. Neither may change.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.language.values import Printer


def _descendants(parent: type[Printer]) -> Iterator[type[Printer]]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def printer_classes() -> dict[str, type[Printer]]:
    """Every printer that has a kind of its own, by that kind."""
    decoders()  # imports every module of this package
    return {each.kind: each for each in _descendants(Printer) if "kind" in vars(each)}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def dump_printer(printer: Printer) -> dict[str, Any]:
    return {"kind": printer.kind, **{field.name: getattr(printer, field.name) for field in dataclasses.fields(printer)}}


def load_printer(stored: dict[str, Any]) -> Printer:
    fields = {name: _as_tuples(value) for name, value in stored.items() if name != "kind"}
    return printer_classes()[stored["kind"]](**fields)
