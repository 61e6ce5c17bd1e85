"""Reads one probe's options into a ProbeSpec."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Node, NotAMap, Option, Settings, UnknownKey
from perfbpfd.probes.config.columns import EVENTS
from perfbpfd.probes.config.exporter import EXPORTER, EXPORTER_DEFAULTS
from perfbpfd.probes.config.hook_checks import hook_problems
from perfbpfd.probes.config.hooks import HOOK_KINDS, HOOK_OPTIONS, hook_spec, only_one
from perfbpfd.probes.config.metrics import RECORDING_OPTIONS, metrics_of
from perfbpfd.probes.config.only import ONLY, limited
from perfbpfd.probes.config.outermost import OUTERMOST
from perfbpfd.probes.config.profile import PROFILE, SAMPLE, stack_problems
from perfbpfd.probes.config.program import PROGRAM
from perfbpfd.probes.config.spec import DEFAULT_MAX_OUTSTANDING, DEFAULT_MAX_PENDING, HookSpec, ProbeSpec
from perfbpfd.probes.language.layout import is_power_of_two
from perfbpfd.probes.measures import measures
from perfbpfd.probes.measures.spec import OUTSTANDING
from perfbpfd.probes.sources.base import MAX_SITES

_FUNCTION = shapes.pattern("a function's name", r"[^\s]{1,200}")
_IN_FILES = r"[^\s:/]{1,200}:[^\s:]{1,200}"
# A probe has exactly one of these keys.
KINDS = (*HOOK_KINDS, "program", "ebpf_exporter")
OPTIONS = {
    **HOOK_OPTIONS,
    "program": Option(PROGRAM, "A bcc program or a compiled object of your own, in place of a source"),
    "ebpf_exporter": Option(EXPORTER, "A file of ebpf_exporter's, with its object beside it, in place of a source"),
    **RECORDING_OPTIONS,
    "help": Option(shapes.TEXT, "The metric's help text"),
    "events": Option(EVENTS, "Fields of a record for each hit: a list of terms, or a map of names to expressions"),
    "profile": PROFILE,
    "sample": SAMPLE,
    "max_series": Option(
        shapes.whole(1, 1_000_000), "Label sets beyond this many land in __overflow__; 1024 by default"
    ),
    "expire": Option(shapes.DURATION, "Retire a series that has been idle this long"),
    "max_rate": Option(shapes.whole(1, 10**10), "Suspend the probe above this many hits per second"),
    "required": Option(shapes.BOOLEAN, "Exit at start, or refuse a reload, if it cannot attach"),
    "ring_pages": Option(
        shapes.whole(1, 1 << 16), "Pages of each CPU's ring for events, a power of two; 256 KiB by default"
    ),
    "hot": Option(shapes.BOOLEAN, "Marks a probe whose hook fires very often"),
    "only": ONLY,
    "needs_only": Option(shapes.BOOLEAN, "Refuse to run without `only`, since each hit costs its process much"),
    "gap_if_present": Option(
        shapes.one_or_more(shapes.pattern("program:FUNCTION, or a glob of libraries and a function", _IN_FILES), 64),
        "With `only`: a process that has one of these functions in a file that is not hooked is a gap",
    ),
    "outermost": OUTERMOST,
    "never_unwind": Option(
        shapes.one_or_more(_FUNCTION, MAX_SITES),
        "Functions that no exception passes through; they get the kernel's return probe",
    ),
    "unsafe_returns": Option(
        shapes.either(shapes.BOOLEAN, shapes.list_of(_FUNCTION, MAX_SITES)),
        "Use a return probe even where an exception would kill the program; a list allows it for those functions",
    ),
    "multi_links": Option(shapes.BOOLEAN, "false gives each site of a wide glob a perf event of its own"),
}
# These go unchanged into the ProbeSpec's fields of the same names.
_COPIED_OPTIONS = (
    "help",
    "max_series",
    "expire",
    "max_rate",
    "required",
    "ring_pages",
    "hot",
    "needs_only",
    "unsafe_returns",
    "never_unwind",
    "gap_if_present",
    "multi_links",
)
_NOT_FOR_PROGRAMS = ("filter", "labels", "events", "profile", "sample", "max_rate", "outermost", *RECORDING_OPTIONS)
_NEED_UNTIL = ("key", "restart", "from")


def _program_probe(name: str, settings: Settings) -> ProbeSpec:
    for option, place in settings.places.items():
        if option in _NOT_FOR_PROGRAMS:
            raise Problem(f"{option} does not apply to a program of your own", "remove it", place=place)
    options = settings.pick(*_COPIED_OPTIONS)
    if "program" in settings.values:
        return ProbeSpec(name, settings.values["program"], place=settings.place, **options)
    return ProbeSpec(name, settings.values["ebpf_exporter"], place=settings.place, **EXPORTER_DEFAULTS | options)


def _source_probe(name: str, settings: Settings) -> ProbeSpec:
    metrics, measure_settings = metrics_of(settings)
    start = hook_spec(settings, measure_settings.values.get("key", ()))
    until = measure_settings.values.get("until")
    with_own_keys = [each for each in start.alternatives if each.key != start.key]
    if until is None:
        misplaced = {option: measure_settings.places[option] for option in measure_settings.pick(*_NEED_UNTIL)}
        if with_own_keys:
            misplaced["key"] = with_own_keys[0].targets.place
        for option, place in misplaced.items():
            raise Problem(f"{option} needs `until`", "from entry to return, calls pair by thread", place=place)
    elif not until.key and not with_own_keys:
        until = replace(until, key=start.key)
    spec = ProbeSpec(
        name,
        start,
        until,
        metrics,
        place=settings.place,
        from_return=measure_settings.values.get("from") == "return",
        **settings.pick("events", "profile", "sample", "outermost", *_COPIED_OPTIONS),
        **measure_settings.pick("restart", "after_skip", "timeout", "max_pending"),
    )
    return _as_outstanding(spec, measure_settings) if spec.outstanding else spec


def _as_outstanding(spec: ProbeSpec, pairing: Settings) -> ProbeSpec:
    """The probe with its `until` as the hook that releases. Its own hook records as if it had no other."""
    assert spec.until
    for option, place in pairing.places.items():
        if option not in measures()[OUTSTANDING].options:
            raise Problem(f"{option} does not go with `outstanding`", "remove it, or make two probes", place=place)
    if spec.until.labels or spec.until.events:
        message = "what is outstanding has no end yet, so `until` can have no labels or events"
        raise Problem(message, "give them to the probe", place=pairing.places["until"])
    return replace(
        spec,
        until=None,
        release=spec.until,
        replaces=tuple(pairing.values.get("replaces", ())),
        max_pending=DEFAULT_MAX_PENDING,
        max_outstanding=pairing.values.get("max_pending", DEFAULT_MAX_OUTSTANDING),
    )


def _assemble(name: str, settings: Settings) -> ProbeSpec | None:
    """Build the spec. Returns None if the source or the measure, on which the rest depends, could not be read."""
    kind = only_one(settings, KINDS, "source", needed=True)
    measure_key = only_one(settings, RECORDING_OPTIONS, "measure", needed=False)
    if kind not in settings.values or (measure_key and measure_key not in settings.values):
        return None
    pages = settings.values.get("ring_pages", 1)
    if not is_power_of_two(pages):
        raise Problem(f"ring_pages must be a power of two, and {pages} is not", place=settings.places["ring_pages"])
    return limited((_source_probe if kind in HOOK_KINDS else _program_probe)(name, settings), settings)


def read_probe(name: str, node: Node, problems: list[Problem]) -> ProbeSpec | None:
    """Read one probe, and add all its problems to `problems`. Returns None if too little of it could be read."""
    found: list[Problem] = []
    settings = shapes.read_record(OPTIONS, node, found)
    has_source = not settings.places.keys().isdisjoint(KINDS)
    # A misspelt source has been reported already, and "it has no source" would only say so again.
    source_may_be_misspelt = any(isinstance(problem, UnknownKey | NotAMap) for problem in found)
    spec = None
    try:
        if has_source or not source_may_be_misspelt:
            spec = _assemble(name, settings)
        if spec and isinstance(spec.body, HookSpec):
            found += (*hook_problems(spec), *stack_problems(spec, settings))
    except Problem as problem:
        found.append(problem)
    problems += (problem.at(node.head, name) for problem in found)
    return spec
