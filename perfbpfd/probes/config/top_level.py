"""The keys at the top level of a configuration file, and the JSON Schema of the whole file."""

from __future__ import annotations

import unicodedata

from perfbpfd.base import quantities, shapes
from perfbpfd.base.errors import Place, Problem, suggest
from perfbpfd.base.shapes import Option, Schema, Settings, Shape
from perfbpfd.probes import catalog
from perfbpfd.probes.config import names, probe
from perfbpfd.probes.config.address import parse_address
from perfbpfd.probes.config.spec import MAX_PROBES
from perfbpfd.probes.config.yamlfile import path_beside
from perfbpfd.probes.sources.terms import OWNERS

_LEAST_MEMORY = 1 << 16
_STREAMS = ("stdout", "stderr")
_INCLUDABLE = ["default", *catalog.bundled()]


def _includable_name(name: str) -> str:
    if name not in _INCLUDABLE:
        raise Problem(f'no bundled probe is named "{name:.60}"', suggest(name, _INCLUDABLE))
    return name


def _event_log(target: str, place: Place) -> str:
    """A stream's name or a file's path. A near miss such as STDOUT is refused, lest it become a file."""
    if not target or target in _STREAMS:
        return target
    plain = unicodedata.normalize("NFKC", target).lower().strip(". ")
    if plain in _STREAMS:
        raise Problem(f'"{target}" would be a file', f"did you mean {plain}? For a file, write ./{target}")
    return path_beside(place, target)


def _memory_limit(text: str) -> int | None:
    size = quantities.size(text)
    if size is not None and size < _LEAST_MEMORY:
        raise Problem(f"max_memory is {size:,} bytes, in which no probe fits", "give a unit, as in 512MiB")
    return size


def _probes_shape() -> Shape:
    """The shape of `probes`. It leaves each probe as a node, since bundled probes are merged in before reading."""
    one_probe = {**shapes.record(probe.OPTIONS).schema, "type": ["object", "null"]}
    # An option set to null removes that of a bundled probe.
    one_probe["properties"] = {
        name: {"description": option.help, "anyOf": [option.shape.schema, {"type": "null"}]}
        for name, option in probe.OPTIONS.items()
    }
    schema = {
        "type": ["object", "null"],
        "propertyNames": {"pattern": f"^{names.NAME}$"},
        "additionalProperties": one_probe,
        "maxProperties": MAX_PROBES,
    }
    return Shape("a map of names to probes", (dict, type(None)), lambda node, _: node.value or {}, schema)


_INCLUDED = shapes.scalar("a bundled probe's name", _includable_name, {"enum": _INCLUDABLE})
_INVENTORY_OPTIONS = {
    "enabled": Option(shapes.BOOLEAN, "true by default"),
    "run_time": Option(shapes.BOOLEAN, "Export each program's run time; this slows every BPF program of the host"),
}
_INVENTORY = shapes.either(
    shapes.then(shapes.BOOLEAN, lambda enabled, place: Settings(place, {"enabled": enabled})),
    shapes.record(_INVENTORY_OPTIONS),
)
TOP_OPTIONS = {
    "listen": Option(shapes.scalar("HOST:PORT", parse_address), "The address of the endpoint"),
    "web_config_file": Option(
        shapes.TEXT, "TLS and basic authentication, in the format of Prometheus's web.config.file"
    ),
    "event_log": Option(
        shapes.then(shapes.TEXT, _event_log), "Where events go as JSON lines: stdout, stderr or a path"
    ),
    "inventory": Option(_INVENTORY, "Whether to track the host's BPF programs"),
    "include": Option(
        shapes.either(shapes.one_or_more(_INCLUDED, MAX_PROBES, least=0), shapes.NOTHING), "Bundled probes to run"
    ),
    "owner_labels": Option(
        shapes.one_or_more(shapes.choice(*OWNERS), len(OWNERS), least=0),
        "The labels that bundled probes get in place of unit, such as [namespace, pod, container]",
    ),
    "max_memory": Option(
        shapes.scalar("a size such as 512MiB", _memory_limit, {"type": ["string", "integer"]}),
        "The kernel memory that all probes together may take; by default a quarter of the host's or the cgroup's",
    ),
    "probes": Option(_probes_shape(), "The probes, by name"),
}


def json_schema() -> Schema:
    """The JSON Schema of a configuration file, for editors."""
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "perfbpfd configuration"}
    return {**header, **shapes.record(TOP_OPTIONS).schema}
