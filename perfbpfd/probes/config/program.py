"""`program`: a user's own bcc source or compiled object, the hooks of its functions, and the maps to export."""

from __future__ import annotations

import io
from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.probes.config import files, yamlfile
from perfbpfd.probes.config.headers import read_headers
from perfbpfd.probes.config.hooks import PROGRAM_SOURCE_OPTIONS, SOURCE_OPTIONS, targets_of
from perfbpfd.probes.config.map_exports import C_NAME, MAP_EXPORT
from perfbpfd.probes.config.spec import ObjectConstant, ProgramSpec, Targets


def named_hooks(settings: Settings) -> dict[str, tuple[Targets, ...]]:
    """What `attach` says, by function."""
    return {function: hooks for function, hooks, _ in settings.values.get("attach", ())}


def _c_text(raw: bytes) -> str:
    """The same text with any line ends, so that saving a program another way does not change its probe."""
    try:
        return io.TextIOWrapper(io.BytesIO(raw), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Problem(f"line {line} is not valid UTF-8", "save the file as UTF-8") from None


def _bcc_program(path: str, settings: Settings) -> ProgramSpec:
    try:
        text = files.once(_c_text, yamlfile.read(path))
        headers = files.once(read_headers, path, text)
    except Problem as problem:
        raise Problem(f"{path}: {problem.message}", *problem.hints, place=settings.places["file"]) from None
    hooks = tuple((function, each) for function, its_hooks in named_hooks(settings).items() for each in its_hooks)
    if not hooks:
        raise Problem("attach names no function", "write, for example: attach: {my_function: {kprobe: vfs_read}}")
    only_for_objects = {
        "constants are": ("constants" in settings.values, "constants"),
        "the types of events are": (any(struct for _, struct in settings.values.get("events", ())), "events"),
        "xdp, tc and lsm are": (any(each.source not in SOURCE_OPTIONS for _, each in hooks), "attach"),
    }
    for subject, (is_given, option) in only_for_objects.items():
        if is_given:
            raise Problem(f"{subject} only for a compiled object, and {path} is C", place=settings.places[option])
    return ProgramSpec(path, text, hooks, (), (), headers)


def _object_program(path: str, settings: Settings) -> ProgramSpec:
    # Imported here, so that a daemon without objects does without its memory.
    from perfbpfd.probes.config.objects import read_object, with_hooks

    try:
        compiled = read_object(path)
    except Problem as problem:
        raise Problem(f"{path}: {problem.message}", *problem.hints, place=settings.places["file"]) from None
    compiled = replace(
        compiled,
        constants=tuple(ObjectConstant(*each) for each in settings.values.get("constants", ())),
        record_types=tuple((name, struct) for name, struct in settings.values.get("events", ()) if struct),
    )
    compiled, hooks = with_hooks(compiled, named_hooks(settings), settings.places["file"])
    return ProgramSpec(path, "", hooks, (), (), object=compiled)


def _program(settings: Settings, place: Place) -> ProgramSpec:
    values = settings.values
    path = yamlfile.path_beside(place, values["file"])
    metrics = tuple(
        replace(export, name=name, map=export.map or name, place=name_place)
        for name, export, name_place in values.get("metrics", ())
    )
    program = _object_program(path, settings) if path.endswith(".o") else _bcc_program(path, settings)
    return replace(program, metrics=metrics, outputs=tuple(name for name, _ in values.get("events", ())))


_HOOK = shapes.then(shapes.record(PROGRAM_SOURCE_OPTIONS), lambda settings, _: targets_of(settings))
_STRUCT = shapes.pattern("a struct's name", r"(struct )?[A-Za-z_][A-Za-z0-9_]{0,127}")
# Each output, with the name of its records' struct or else "".
_EVENTS = shapes.either(
    shapes.then(shapes.one_or_more(C_NAME, 16), lambda names, _: tuple((name, "") for name in names)),
    shapes.then(shapes.map_of(C_NAME, _STRUCT, 16), lambda entries, _: tuple(entry[:2] for entry in entries)),
)
_CONSTANT = shapes.either(shapes.TEXT, shapes.list_of(shapes.TEXT, 4096))
ATTACH = Option(
    shapes.map_of(C_NAME, shapes.one_or_more(_HOOK, 16, least=0), 256),
    "For each function, its hook; in an object, for those that are not to go where their section says",
)
_PROGRAM_OPTIONS = {
    "file": Option(shapes.TEXT, "The bcc C file or the object (NAME.o), relative to this one", required=True),
    "attach": ATTACH,
    "constants": Option(shapes.map_of(C_NAME, _CONSTANT, 256), "Values for an object's read-only variables"),
    "metrics": Option(shapes.map_of(C_NAME, MAP_EXPORT, 64), "For each metric, the table that holds it"),
    "events": Option(_EVENTS, "The outputs to read, by default all; or for each, the struct of its records"),
}
PROGRAM = shapes.then(shapes.record(_PROGRAM_OPTIONS), _program)
