"""A file or a folder of them, with the bundled probes that they include, as one Config."""

from __future__ import annotations

import os
import unicodedata
from dataclasses import replace
from pathlib import Path

from perfbpfd import catalog
from perfbpfd.base import shapes
from perfbpfd.base.errors import ConfigError, Place, Problem, suggest
from perfbpfd.base.shapes import Node, Option, Schema, Shape
from perfbpfd.config import names, yamlfile
from perfbpfd.config.measure import MEASURE_OPTIONS
from perfbpfd.config.probe import KINDS, OPTIONS, read_probe
from perfbpfd.config.spec import MAX_PROBES, Config
from perfbpfd.config.web import parse_address, read_web

DEFAULT_PATH = "/etc/perfbpfd"
MAX_FILES = 256


def _bundled(name: str) -> str:
    if name != "default" and name not in catalog.bundled():
        raise Problem(f'no bundled probe is named "{name:.60}"', suggest(name, ["default", *catalog.bundled()]))
    return name


def _event_log(target: str, place: Place) -> str:
    if target in ("", "stdout", "stderr"):
        return target
    if (word := unicodedata.normalize("NFKC", target).lower().strip(". ")) in ("stdout", "stderr"):
        raise Problem(f'"{target}" would be a file', f"did you mean {word}? For a file, write ./{target}")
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
            shapes.then(shapes.BOOLEAN, lambda enabled, place: shapes.Settings(place, {"enabled": enabled})),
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
        raise ConfigError([Problem(f"cannot read it: {error.strerror}", place=Place(folder))]) from None
    return [os.path.join(folder, name) for name in listed if name.lower().endswith((".yaml", ".yml"))]


def _beside(place: Place, path: str) -> str:
    return os.path.join(os.path.dirname(place.file), path)


def _bundled_node(name: str, problems: list[Problem]) -> Node:
    path = str(catalog.bundled()[name])
    root = shapes.read_record(TOP_OPTIONS, yamlfile.parse(yamlfile.read_text(path), path, problems), problems)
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


def _option_names(node: Node | None) -> frozenset[str]:
    return frozenset(node.value if node and isinstance(node.value, dict) else ())


def _combine(roots: list[Node], problems: list[Problem]) -> shapes.Settings:
    """One record for all files, with `include` and `probes` joined."""
    whole = shapes.Settings(Place(""), {"include": [], "probes": {}})
    for root in roots:
        record = shapes.read_record(TOP_OPTIONS, root, problems)
        whole.values["include"] += record.values.pop("include", ())
        for name, node in record.values.pop("probes", {}).items():
            first = whole.values["probes"].setdefault(name, node)
            if first is not node:
                problems.append(
                    Problem(f'the probe "{name:.60}" is repeated', f"it is also at {first.head}", place=node.head)
                )
        for name, value in record.values.items():
            if name in whole.places:
                problems.append(
                    Problem(
                        f"{name} is repeated",
                        f"it is also at {whole.places[name]}",
                        place=record.places[name],
                    )
                )
            whole.values[name], whole.places[name] = value, record.places[name]
    return whole


def _build(roots: list[Node], problems: list[Problem], web_file: str | None) -> Config:
    if not problems and all(root.value is None for root in roots):
        # Likelier a file cut short than a wish to drop every probe and its totals.
        raise ConfigError(
            [Problem("the configuration is empty", "to run no probe, write probes: {}", place=roots[0].place)]
        )
    record = _combine(roots, problems)
    values = record.values
    included = [each for name, _ in values["include"] for each in (catalog.DEFAULT if name == "default" else (name,))]
    nodes = {name: _override(_bundled_node(name, problems), values["probes"].get(name)) for name in included}
    nodes |= {name: node for name, node in values["probes"].items() if name not in nodes}
    if len(nodes) > MAX_PROBES:
        place = list(nodes.values())[MAX_PROBES].head
        raise ConfigError(
            [Problem(f"there are {len(nodes)} probes; the limit is {MAX_PROBES}", "remove some", place=place)]
        )
    problems += filter(None, (names.name_problem(name, node.head) for name, node in nodes.items()))
    probes = tuple(filter(None, (read_probe(name, node, problems) for name, node in nodes.items())))
    problems += names.collisions(probes)
    probes = tuple(
        replace(spec, overrides=_option_names(values["probes"].get(spec.name))) if spec.name in included else spec
        for spec in probes
    )

    config = Config(probes, **record.pick("listen", "event_log"))
    if inventory := values.get("inventory"):
        config = replace(config, inventory=inventory.values.get("enabled", True), **inventory.pick("run_time"))
    if web_file:
        try:
            config = replace(config, web=read_web(web_file, problems))
        except Problem as problem:
            problems.append(problem)
    if problems:
        places = [problem.place or Place("") for problem in problems]
        order = sorted(range(len(problems)), key=lambda n: (places[n].file, places[n].line))
        raise ConfigError({str(problems[n]): problems[n] for n in order}.values())
    return config


def _web_file(roots: dict[str, Node]) -> str | None:
    for root in roots.values():
        node = root.value.get("web_config_file") if isinstance(root.value, dict) else None
        if node and isinstance(node.value, str) and "\0" not in node.value:
            return _beside(node.place, node.value)
    return None


def load_text(text: str, name: str = "<text>", web_file: str | None = None) -> Config:
    """Raises ConfigError with every problem. `name` stands for the file in messages."""
    problems: list[Problem] = []
    try:
        root = yamlfile.parse(text, name, problems)
    except Problem as problem:
        raise ConfigError([*problems, problem]) from None
    return _build([root], problems, web_file or _web_file({name: root}))


def load(path: str | Path | None = None, web_file: str | None = None) -> Config:
    """A file or a folder; with neither, /etc/perfbpfd or else the default set. Raises ConfigError."""
    if path is None and not (os.path.isdir(DEFAULT_PATH) and _files(DEFAULT_PATH)):
        return load_text("include: [default]", web_file=web_file)
    path = os.fspath(DEFAULT_PATH if path is None else path)
    files = _files(path) if os.path.isdir(path) else [path]
    if not 0 < len(files) <= MAX_FILES:
        message = f"the folder has {len(files)} *.yaml files; it may have from 1 to {MAX_FILES}"
        raise ConfigError([Problem(message, place=Place(path))])
    problems: list[Problem] = []
    roots = {}
    for file in files:
        try:
            roots[os.path.abspath(file)] = yamlfile.parse(yamlfile.read_text(file), file, problems)
        except Problem as problem:
            problems.append(problem)
    web_file = web_file or _web_file(roots)
    if web_file and len(files) > 1:  # it may lie in the same folder
        roots.pop(os.path.abspath(web_file), None)
    return _build(list(roots.values()), problems, web_file)
