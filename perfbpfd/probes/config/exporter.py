"""`ebpf_exporter`: that exporter's file and the object beside it, as a program."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from perfbpfd.base import shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Node, Option, Settings
from perfbpfd.probes.config import files, yamlfile
from perfbpfd.probes.config.program import ATTACH, named_hooks
from perfbpfd.probes.config.spec import ProgramSpec, Targets
from perfbpfd.probes.sources.perf_event import PerfEvent, numbered_event

if TYPE_CHECKING:
    from perfbpfd.probes.ebpf_exporter.spec import ExporterSpec

# That exporter has no limit on series.
EXPORTER_DEFAULTS: dict[str, Any] = {"max_series": 100_000}
_OPTIONS = {
    "file": Option(shapes.TEXT, "That exporter's YAML file, relative to this one", required=True),
    "attach": ATTACH,
}
_FORMS = shapes.either(
    shapes.then(shapes.TEXT, lambda file, place: Settings(place, {"file": file})), shapes.record(_OPTIONS)
)


def _read_file(raw: bytes, path: str) -> tuple[ExporterSpec | None, list[Problem]]:
    from perfbpfd.probes.ebpf_exporter import file

    problems: list[Problem] = []
    return file.read_file(yamlfile.parse(raw, path, problems), problems), problems


def _program(settings: Settings, problems: list[Problem]) -> ProgramSpec | None:
    # Imported here, so that a daemon without such a probe does without their memory.
    from perfbpfd.probes.config.objects import read_object, with_hooks
    from perfbpfd.probes.ebpf_exporter import sections

    place = settings.place
    path = yamlfile.path_beside(place, settings.values["file"])
    object_path = os.path.splitext(path)[0] + ".bpf.o"
    try:
        raw = yamlfile.read(path)
    except Problem as problem:
        raise Problem(f"{path}: {problem.message}", *problem.hints) from None
    exporter, found = files.once(_read_file, raw, path)
    problems += found
    if exporter is None:
        return None
    try:
        compiled = read_object(object_path)
    except Problem as problem:
        raise Problem(f"{object_path}: {problem.message}", *problem.hints) from None

    def own_section(section: str) -> Targets | None:
        numbers = sections.sampled_event(section)
        return numbers and Targets(PerfEvent.name, (numbered_event(*numbers),), place=place)

    starters = tuple(function for function, section in compiled.sections if section == sections.AFTER_ATTACHING)
    named = {**named_hooks(settings), **dict.fromkeys(starters, ())}
    compiled, hooks = with_hooks(replace(compiled, fault=exporter.fault or compiled.fault), named, place, own_section)
    return ProgramSpec(object_path, "", hooks, (), (), object=replace(compiled, starters=starters), exporter=exporter)


def _convert(node: Node, problems: list[Problem]) -> ProgramSpec | None:
    settings = _FORMS.read(node, problems)
    return settings and _program(settings, problems)


EXPORTER = replace(_FORMS, convert=_convert)
