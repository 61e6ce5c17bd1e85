"""The maps of a probe and the description of its arena, as the JSON that a journal holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perfbpfd.base.digest import digest
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.description import (
    ArenaDescription,
    Book,
    CallsDescription,
    ExemplarsDescription,
    FilterDescription,
    MetricDescription,
    RecordFormat,
    Run,
    SlotsDescription,
)
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.probes.decoders.stored import dump_printer, load_printer
from perfbpfd.probes.language.columns import CapturedColumn

Json = dict[str, Any]


def _dump_spec(spec: MapSpec) -> list[Any]:
    shape = [spec.name, spec.type, spec.key_size, spec.value_size, spec.entries, spec.flags]
    return [*shape, spec.beginning] if spec.beginning else shape


def _dump_run(run: Run) -> list[int]:
    return [run.first, run.count, run.stride]


def _dump_record(record: RecordFormat, with_printers: bool) -> Json:
    columns = [
        {
            "name": column.name,
            "printer": dump_printer(column.printer) if with_printers else column.printer.kind,
            "position": column.position,
            "fold_position": column.fold_position,
            "texts": column.texts,
            "fault": column.fault,
        }
        for column in record.columns
    ]
    return {"format": record.format, "columns": columns}


def _load_record(stored: Json) -> RecordFormat:
    columns = (
        CapturedColumn(
            name=column["name"],
            printer=load_printer(column["printer"]),
            position=column["position"],
            fold_position=column["fold_position"],
            texts=tuple(column["texts"]),
            fault=column["fault"] and tuple(column["fault"]),
        )
        for column in stored["columns"]
    )
    return RecordFormat(stored["format"], tuple(columns))


def _dump_slots(slots: SlotsDescription, with_printers: bool) -> Json:
    return {
        "slots": _dump_run(slots.slots),
        "key_offset": slots.key_offset,
        "series_offset": slots.series_offset,
        "key": _dump_record(slots.key, with_printers),
        "keys_map": slots.keys_map,
        "free": slots.free,
        "free_count": slots.free_count,
        "cursor": slots.cursor,
        "claims": slots.claims,
        "reserved": slots.reserved,
        "homes": slots.shortcuts and _dump_run(slots.shortcuts),
    }


def _load_slots(stored: Json) -> SlotsDescription:
    return SlotsDescription(
        slots=Run(*stored["slots"]),
        key_offset=stored["key_offset"],
        series_offset=stored["series_offset"],
        key=_load_record(stored["key"]),
        keys_map=stored["keys_map"],
        free=stored["free"],
        free_count=stored["free_count"],
        cursor=stored["cursor"],
        claims=stored["claims"],
        reserved=stored.get("reserved", 0),
        shortcuts=Run(*stored["homes"]) if stored.get("homes") else None,
    )


def _dump_exemplars(exemplars: ExemplarsDescription | None, with_printers: bool) -> Json:
    if exemplars is None:
        return {}
    record = _dump_record(exemplars.record, with_printers)
    return {"exemplars": {"buckets": _dump_run(exemplars.buckets), "record": record}}


def _load_exemplars(stored: Json) -> ExemplarsDescription:
    return ExemplarsDescription(Run(*stored["buckets"]), _load_record(stored["record"]))


def _dump_calls(calls: CallsDescription) -> Json:
    return {
        "cells": calls.cells and _dump_run(calls.cells),
        "spilled": calls.spilled,
        **({"has_cells_for_until": True} if calls.cells and not calls.pairs_by_call else {}),
        "sweep_request": [calls.sweep_cell, calls.sweep_since, calls.sweep_key],
        "timeout": calls.timeout,
    }


def _load_calls(stored: Json) -> CallsDescription:
    cell, since, key = stored["sweep_request"]
    cells = stored["cells"] and Run(*stored["cells"])
    pairs_by_call = bool(cells) and "has_cells_for_until" not in stored
    return CallsDescription(cells, stored["spilled"], cell, since, key, stored["timeout"], pairs_by_call)


def _dump_arena(arena: ArenaDescription, with_printers: bool) -> Json:
    metrics = [
        {
            "feeds": metric.feeds,
            "per_cpu": _dump_run(metric.per_cpu),
            "slots": metric.slots and _dump_slots(metric.slots, with_printers),
            **_dump_exemplars(metric.exemplars, with_printers),
        }
        for metric in arena.metrics
    ]
    return {
        "books": {book.value: [_dump_run(run) for run in runs] for book, runs in arena.books.items()},
        "metrics": metrics,
        "filter": [arena.filter.bank, arena.filter.tables, arena.filter.bank_words],
        "calls": arena.calls and _dump_calls(arena.calls),
        "event": arena.event and _dump_record(arena.event, with_printers),
        "cgroups_met": arena.cgroups_met,
    }


def _load_arena(stored: Json) -> ArenaDescription:
    metrics = (
        MetricDescription(
            feeds=tuple((column, shift) for column, shift in metric["feeds"]),
            per_cpu=Run(*metric["per_cpu"]),
            slots=metric["slots"] and _load_slots(metric["slots"]),
            exemplars=_load_exemplars(metric["exemplars"]) if "exemplars" in metric else None,
        )
        for metric in stored["metrics"]
    )
    return ArenaDescription(
        books={Book(book): tuple(Run(*run) for run in runs) for book, runs in stored["books"].items()},
        metrics=tuple(metrics),
        filter=FilterDescription(*stored["filter"]),
        calls=stored["calls"] and _load_calls(stored["calls"]),
        event=stored["event"] and _load_record(stored["event"]),
        cgroups_met=stored["cgroups_met"],
    )


@frozen
class MapsDescription:
    """A probe's maps by placeholder, the size of its rings, and what its parts add in their `describe`."""

    specs: Mapping[int, MapSpec]
    ring_pages: int
    arena: ArenaDescription | None = None

    def dump(self, with_printers: bool = True) -> Json:
        specs = {str(int(placeholder)): _dump_spec(spec) for placeholder, spec in self.specs.items()}
        arena = self.arena and _dump_arena(self.arena, with_printers)
        return {"specs": specs, "ring_pages": self.ring_pages, "arena": arena}

    @classmethod
    def load(cls, stored: Json) -> MapsDescription:
        specs = {int(placeholder): MapSpec(*fields) for placeholder, fields in stored["specs"].items()}
        return cls(specs, stored["ring_pages"], stored["arena"] and _load_arena(stored["arena"]))

    def has_layout_of(self, other: MapsDescription) -> bool:
        """Whether programs for the other can use these maps. Printers may differ, as when a glob matches more.

        Without an arena, so may the size of the rings: what a user's own maps hold cannot move to others.
        """
        ours = self if self.arena else replace(self, ring_pages=other.ring_pages)
        return digest(ours.dump(with_printers=False)) == digest(other.dump(with_printers=False))
