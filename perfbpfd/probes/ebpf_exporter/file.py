"""Reads a file of ebpf_exporter's. As there, unknown keys and keys without a value are ignored."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from perfbpfd.base import quantities, shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node, Option, Settings, Shape
from perfbpfd.probes.ebpf_exporter import buckets, patterns
from perfbpfd.probes.ebpf_exporter.decoders import DECODERS
from perfbpfd.probes.ebpf_exporter.own_metrics import OWN_NAMES
from perfbpfd.probes.ebpf_exporter.spec import CgroupMap, Decoder, ExporterSpec, Label, Metric

_DEFAULT_FLUSH_INTERVAL = 3600.0
_MOST_ITEMS = 1024
_LARGEST_KEY = 1 << 16
_NAME = shapes.pattern("a name of letters, digits and _", r"[A-Za-z_][A-Za-z0-9_]{0,255}")
_SLOT = shapes.whole(0, 1 << 53)


def _record(
    required: Mapping[str, Shape], optional: Mapping[str, Shape], finish: Callable[[Settings, Place], Any]
) -> Shape:
    options = {name: Option(shape, "", name in required) for name, shape in {**required, **optional}.items()}

    def convert(node: Node, problems: list[Problem]) -> Settings:
        assert isinstance(node.value, dict)
        known = {name: child for name, child in node.value.items() if name in options and child.value is not None}
        return shapes.read_record(options, replace(node, value=known), problems)

    return shapes.then(replace(shapes.record(options), convert=convert), finish)


def _list_of(item: Shape, least: int = 0) -> Shape:
    return shapes.list_of(item, _MOST_ITEMS, least)


def _go_duration(text: str) -> float | None:
    """The seconds in a text such as 1h30m. 0 stands for the default."""
    parts = [quantities.duration(part) for part in re.split(r"(?<=[a-z])(?=[0-9.])", text)]
    if text != "0" and None in parts:
        return None
    return float(sum(filter(None, parts))) or _DEFAULT_FLUSH_INTERVAL


def _decoder(settings: Settings, _: Place) -> Decoder:
    if settings.values["name"] == "regexp" and "regexps" not in settings.values:
        raise Problem("this decoder has no regexps", "list them under `regexps`")
    return Decoder(**settings.values)


def _label(settings: Settings, _: Place) -> Label:
    return Label(**{"padding": 0, **settings.values})


def _metric(settings: Settings, place: Place, **further: Any) -> Metric:
    metric = Metric(**{"labels": (), **settings.pick("name", "help", "labels")}, place=place, **further)
    names = [label.name for label in (metric.labels[:-1] if metric.buckets else metric.labels)]
    for name in names:
        if names.count(name) > 1 or name.startswith("__") or (name == "le" and metric.buckets):
            raise Problem(f'the label "{name}" is repeated or reserved', "rename it")
    if metric.name in OWN_NAMES:
        raise Problem(f'"{metric.name}" is the name of a built-in metric', "rename the map")
    return metric


def _counter(settings: Settings, place: Place) -> Metric:
    interval = settings.values.get("flush_interval", _DEFAULT_FLUSH_INTERVAL)
    return _metric(settings, place, flush_interval=interval if settings.values.get("perf_event_array") else None)


def _histogram(settings: Settings, place: Place) -> Metric:
    values = settings.values
    type_, dynamic = values["bucket_type"], range(values.get("bucket_min", 0), values.get("bucket_max", 0) + 1)
    slots = values.get("bucket_keys", ()) if type_ == buckets.FIXED else dynamic
    return _metric(settings, place, buckets=buckets.buckets(type_, slots, float(values.get("bucket_multiplier") or 1)))


def _cgroup_map(settings: Settings, place: Place) -> CgroupMap:
    values = settings.values
    return CgroupMap(values["name"], values.get("type") == "cgrp_storage", values.get("regexps", ()), place)


def _spans_refusal(names: tuple[str, ...], place: Place) -> tuple[str, ...]:
    if not names:
        return ()
    message = f"{place} asks for spans ({', '.join(names):.200}), and perfbpfd sends none"
    return message, "remove `tracing` from that file, or read the ring buffer as events, with `program`"


def _file(settings: Settings, place: Place) -> ExporterSpec:
    values = settings.values
    metrics, fault = values.get("metrics", ()), values.get("tracing", ())
    if not (metrics or fault):
        raise Problem("this file has no counters or histograms", "name a file of ebpf_exporter's, version 2")
    return ExporterSpec(place.file, metrics, values.get("kaddrs", ()), values.get("cgroup_id_map"), fault)


_REGEXPS = _list_of(shapes.scalar("a regular expression", lambda text: patterns.compiled(text) and text))
_TEXT_OR_EMPTY = shapes.either(shapes.TEXT, shapes.then(shapes.NOTHING, lambda *_: ""))
_STATIC_MAP = shapes.then(
    shapes.map_of(shapes.TEXT, _TEXT_OR_EMPTY, 1 << 16), lambda entries, _: tuple(entry[:2] for entry in entries)
)
_DECODER = _record(
    {"name": shapes.choice(*DECODERS)},
    {"static_map": _STATIC_MAP, "allow_unknown": shapes.BOOLEAN, "regexps": _REGEXPS},
    _decoder,
)
_LABEL = _record(
    {"name": _NAME, "size": shapes.whole(1, _LARGEST_KEY), "decoders": _list_of(_DECODER, least=1)},
    {"padding": shapes.whole(0, _LARGEST_KEY)},
    _label,
)
_COUNTER = _record(
    {"name": _NAME, "help": shapes.TEXT},
    {
        "labels": _list_of(_LABEL),
        "perf_event_array": shapes.BOOLEAN,
        "flush_interval": shapes.scalar("a duration such as 30s or 1h30m", _go_duration),
    },
    _counter,
)
_HISTOGRAM = _record(
    {
        "name": _NAME,
        "help": shapes.TEXT,
        "labels": _list_of(_LABEL, least=1),
        "bucket_type": shapes.choice(*buckets.BOUNDS),
    },
    {
        "bucket_min": _SLOT,
        "bucket_max": _SLOT,
        "bucket_multiplier": shapes.scalar("a number", quantities.decimal),
        "bucket_keys": _list_of(_SLOT),
    },
    _histogram,
)
_METRICS = _record(
    {},
    {"counters": _list_of(_COUNTER), "histograms": _list_of(_HISTOGRAM)},
    lambda settings, _: (*settings.values.get("counters", ()), *settings.values.get("histograms", ())),
)
_SPAN = _record(
    {},
    {"name": shapes.TEXT, "ringbuf": shapes.TEXT},
    lambda settings, _: settings.values.get("name") or settings.values.get("ringbuf", "one without a name"),
)
_TRACING = _record(
    {}, {"spans": _list_of(_SPAN)}, lambda settings, place: _spans_refusal(settings.values.get("spans", ()), place)
)
_FILE = _record(
    {},
    {
        "metrics": _METRICS,
        "tracing": _TRACING,
        "kaddrs": _list_of(shapes.then(shapes.TEXT, lambda name, place: (name, f"kaddr_{name}", place))),
        "cgroup_id_map": _record(
            {"name": _NAME}, {"type": shapes.choice("hash", "cgrp_storage"), "regexps": _REGEXPS}, _cgroup_map
        ),
    },
    _file,
)


def read_file(root: Node, problems: list[Problem]) -> ExporterSpec | None:
    """The parsed file as a spec. If anything is wrong, that is added to `problems`, and the result is None."""
    spec: ExporterSpec | None = _FILE.read(root, problems)
    return spec
