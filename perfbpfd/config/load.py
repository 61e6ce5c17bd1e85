"""A file or a folder of them, with the bundled probes that they include, as one Config."""

from __future__ import annotations

import os
import unicodedata
from dataclasses import replace
from pathlib import Path

from perfbpfd import catalog
from perfbpfd.config import names, yamlfile
from perfbpfd.config.measure import MEASURE_OPTIONS
from perfbpfd.config.probe import KINDS, OPTIONS, read_probe
from perfbpfd.config.web import parse_address, read_web
from perfbpfd.model import shapes
from perfbpfd.model.errors import ConfigError, Fault, Place, suggest
from perfbpfd.model.shapes import Node, Option, Schema, Shape
from perfbpfd.model.spec import MAX_PROBES, Config

DEFAULT_PATH = "/etc/perfbpfd"
MAX_FILES = 256


def _bundled(name: str) -> str:
    if name != "default" and name not in catalog.bundled():
        raise Fault(f'no bundled probe is named "{name:.60}"', suggest(name, ["default", *catalog.bundled()]))
    return name


def _event_log(target: str, place: Place) -> str:
    if target in ("", "stdout", "stderr"):
        return target
    if (word := unicodedata.normalize("NFKC", target).lower().strip(". ")) in ("stdout", "stderr"):
        raise Fault(f'"{target}" would be a file', f"did you mean {word}? For a file, write ./{target}")
    return _beside(place, target)


def _as_is(schema: Schema) -> Shape:
    return Shape("a map of names to probes", (dict, type(None)), lambda node, _: node.value or {}, schema)


_PROBE_SCHEMA = {**shapes.record(OPTIONS).schema, "type": ["object", "null"]}
# An option set to null removes that of a bundled probe.
_PROBE_SCHEMA["properties"] = {
    name: {"description": option.help, "anyOf": [option.shape.schema, {"type": "null"}]}
    for name, option in OPTIONS.items()
}
_INCLUDED = shapes.then(
    shapes.scalar("a bundled probe's name", _bundled, {"enum": ["default", *catalog.bundled()]}),
    lambda *pair: pair,
)
_INVENTORY = {
    "enabled": Option(shapes.BOOLEAN, "true by default"),
    "run_time": Option(shapes.BOOLEAN, "Export each program's run time; this slows every BPF program of the host"),
}
TOP_OPTIONS = {
    "listen": Option(shapes.scalar("HOST:PORT", parse_address), "The address of the endpoint"),
    "web_config_file": Option(
        shapes.TEXT, "TLS and basic authentication, in the format of Prometheus's web.config.file"
    ),
    "event_log": Option(
        shapes.then(shapes.TEXT, _event_log), "Where events go as JSON lines: stdout, stderr or a path"
    ),
    "inventory": Option(
        shapes.either(
            shapes.then(shapes.BOOLEAN, lambda enabled, place: shapes.Record(place, {"enabled": enabled})),
            shapes.record(_INVENTORY),
        ),
        "Whether to track the host's BPF programs",
    ),
    "include": Option(
        shapes.either(shapes.one_or_more(_INCLUDED, MAX_PROBES, least=0), shapes.NOTHING),
        "Bundled probes to run",
    ),
    "probes": Option(
        _as_is(
            {
                "type": ["object", "null"],
                "propertyNames": {"pattern": f"^{names.NAME}$"},
                "additionalProperties": _PROBE_SCHEMA,
                "maxProperties": MAX_PROBES,
            }
        ),
        "The probes, by name",
    ),
}


def json_schema() -> Schema:
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "perfbpfd configuration"}
    return {**header, **shapes.record(TOP_OPTIONS).schema}


def _files(folder: str) -> list[str]:
    try:
        listed = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise ConfigError([Fault(f"cannot read it: {error.strerror}", place=Place(folder))]) from None
    return [os.path.join(folder, name) for name in listed if name.lower().endswith((".yaml", ".yml"))]


def _beside(place: Place, path: str) -> str:
    return os.path.join(os.path.dirname(place.file), path)


def _bundled_node(name: str, faults: list[Fault]) -> Node:
    path = str(catalog.bundled()[name])
    root = shapes.read_record(TOP_OPTIONS, yamlfile.parse(yamlfile.read_text(path), path, faults), faults)
    node: Node = root.values["probes"][name]
    return node


def _override(base: Node, own: Node | None) -> Node:
    """Option by option. A source replaces the source, a measure the measure, and null removes."""
    if own is None or own.value is None:
        return base
    if not isinstance(own.value, dict) or not isinstance(base.value, dict):
        return own
    replaced = {name for family in (KINDS, MEASURE_OPTIONS) if own.value.keys() & set(family) for name in family}
    kept = {name: node for name, node in base.value.items() if name not in replaced and name not in own.value}
    given = {name: node for name, node in own.value.items() if node.value is not None or name not in base.value}
    return replace(own, value={**kept, **given})


def _combine(roots: list[Node], faults: list[Fault]) -> shapes.Record:
    """One record for all files, with `include` and `probes` joined."""
    whole = shapes.Record(Place(""), {"include": [], "probes": {}})
    for root in roots:
        record = shapes.read_record(TOP_OPTIONS, root, faults)
        whole.values["include"] += record.values.pop("include", ())
        for name, node in record.values.pop("probes", {}).items():
            first = whole.values["probes"].setdefault(name, node)
            if first is not node:
                faults.append(
                    Fault(f'the probe "{name:.60}" is repeated', f"it is also at {first.head}", place=node.head)
                )
        for name, value in record.values.items():
            if name in whole.places:
                faults.append(
                    Fault(
                        f"{name} is repeated",
                        f"it is also at {whole.places[name]}",
                        place=record.places[name],
                    )
                )
            whole.values[name], whole.places[name] = value, record.places[name]
    return whole


def _build(roots: list[Node], faults: list[Fault], web_file: str | None) -> Config:
    if not faults and all(root.value is None for root in roots):
        # Likelier a file cut short than a wish to drop every probe and its totals.
        raise ConfigError(
            [Fault("the configuration is empty", "to run no probe, write probes: {}", place=roots[0].place)]
        )
    record = _combine(roots, faults)
    values = record.values
    included = [each for name, _ in values["include"] for each in (catalog.DEFAULT if name == "default" else (name,))]
    nodes = {name: _override(_bundled_node(name, faults), values["probes"].get(name)) for name in included}
    nodes |= {name: node for name, node in values["probes"].items() if name not in nodes}
    if len(nodes) > MAX_PROBES:
        place = list(nodes.values())[MAX_PROBES].head
        raise ConfigError(
            [Fault(f"there are {len(nodes)} probes; the limit is {MAX_PROBES}", "remove some", place=place)]
        )
    faults += filter(None, (names.name_fault(name, node.head) for name, node in nodes.items()))
    probes = tuple(filter(None, (read_probe(name, node, faults) for name, node in nodes.items())))
    faults += names.collisions(probes)

    config = Config(probes, **record.pick("listen", "event_log"))
    if inventory := values.get("inventory"):
        config = replace(config, inventory=inventory.values.get("enabled", True), **inventory.pick("run_time"))
    if web_file:
        try:
            config = replace(config, web=read_web(web_file, faults))
        except Fault as fault:
            faults.append(fault)
    if faults:
        places = [fault.place or Place("") for fault in faults]
        order = sorted(range(len(faults)), key=lambda n: (places[n].file, places[n].line))
        raise ConfigError({str(faults[n]): faults[n] for n in order}.values())
    return config


def _web_file(roots: dict[str, Node]) -> str | None:
    for root in roots.values():
        node = root.value.get("web_config_file") if isinstance(root.value, dict) else None
        if node and isinstance(node.value, str) and "\0" not in node.value:
            return _beside(node.place, node.value)
    return None


def load_text(text: str, name: str = "<text>", web_file: str | None = None) -> Config:
    """Raises ConfigError with every fault. `name` stands for the file in messages."""
    faults: list[Fault] = []
    try:
        root = yamlfile.parse(text, name, faults)
    except Fault as fault:
        raise ConfigError([*faults, fault]) from None
    return _build([root], faults, web_file or _web_file({name: root}))


def load(path: str | Path | None = None, web_file: str | None = None) -> Config:
    """A file or a folder; with neither, /etc/perfbpfd or else the default set. Raises ConfigError with every fault."""
    if path is None and not (os.path.isdir(DEFAULT_PATH) and _files(DEFAULT_PATH)):
        return load_text("include: [default]", web_file=web_file)
    path = os.fspath(DEFAULT_PATH if path is None else path)
    files = _files(path) if os.path.isdir(path) else [path]
    if not 0 < len(files) <= MAX_FILES:
        message = f"the folder has {len(files)} *.yaml files; it may have from 1 to {MAX_FILES}"
        raise ConfigError([Fault(message, place=Place(path))])
    faults: list[Fault] = []
    roots = {}
    for file in files:
        try:
            roots[os.path.abspath(file)] = yamlfile.parse(yamlfile.read_text(file), file, faults)
        except Fault as fault:
            faults.append(fault)
    web_file = web_file or _web_file(roots)
    if web_file and len(files) > 1:  # it may lie in the same folder
        roots.pop(os.path.abspath(web_file), None)
    return _build(list(roots.values()), faults, web_file)
