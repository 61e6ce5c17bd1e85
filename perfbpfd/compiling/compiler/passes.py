"""The three passes, run at each site of a generated probe. All its sites share one arena, so they must agree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason, mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.check.constants import PRINTED_STRING_SIZE, STRING_SIZE
from perfbpfd.compiling.compiler.check.probe import check_probe
from perfbpfd.compiling.compiler.emit.programs import Programs
from perfbpfd.compiling.compiler.emit.requests import RequestPrograms
from perfbpfd.compiling.compiler.layout.probe import ProbeLayout, SharedLayout, lay_out_probe
from perfbpfd.compiling.compiler.layout.waiting import WaitingLabels, waiting_labels
from perfbpfd.compiling.compiler.peers import peer_sites
from perfbpfd.compiling.compiler.sites import Placement, Resolved, Skipped, function_printer, pairs_by_call
from perfbpfd.compiling.compiler.tree import CheckedProbe
from perfbpfd.compiling.compiler.watches import SkipPlan, Watches, plan_for_skips
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.syntax import Term
from perfbpfd.probes.sources.base import Site

# In the keys of all of a probe's metrics. The verifier follows each through all its lengths, and gives up at last.
_MOST_LONG_STRINGS = 64
_MOST_MODELS_TRIED = 4096


@frozen
class Program:
    """The C for one placement."""

    placement: Placement
    body: str
    is_end: bool


@frozen
class CompiledProbe:
    """A generated probe at all of its sites."""

    layout: SharedLayout
    # For each site, the number of its hook and its programs. Ends come before the starts that they close.
    programs: tuple[tuple[int, tuple[Program, ...]], ...]
    sweeper: str | None
    skip_detector: str | None
    keeper: str | None
    waiting_labels: WaitingLabels | None
    # The placements that are used, of the probe's own hook and then of its `until`.
    placements: tuple[tuple[Placement, ...], ...]
    watches: Watches | None
    skipped: tuple[Skipped, ...]
    # For peer_unit(): further sites, each with its program.
    of_peers: tuple[tuple[Site, str], ...]


@frozen
class _Fitting:
    """The probe as checked and laid out for one placement of each of its hooks."""

    placements: tuple[Placement, ...]
    probe: CheckedProbe
    layout: ProbeLayout


class _TypesDiffer(Exception):
    """Two functions in binaries do not agree, but may if all their numbers are kept in one way."""


def _may_fail_alone(placement: Placement) -> bool:
    """Whether it is in a binary, and the user has named neither that copy nor that function."""
    return placement.site.optional and placement.site.entry.copy is not None


def _model_candidates(placements: Sequence[Placement]) -> Sequence[Placement]:
    """The placements that may set the layout: one that the user has named, or else any, the host's own first."""
    named = [placement for placement in placements if not _may_fail_alone(placement)]
    return named[:1] or sorted(placements, key=lambda placement: bool(placement.site.other_copy))


def _programs_of_peers(probe: CheckedProbe, emit: Programs, facts: Facts) -> tuple[tuple[Site, str], ...]:
    sites = peer_sites(facts) if probe.knows_peers else ()
    return tuple((site, emit.statement(statement, site.guard)) for site, statement in sites)


class _Compiler:
    """Compiles one probe. One site is the model, which sets the layout, and each other site is compared with it."""

    def __init__(
        self, spec: ProbeSpec, facts: Facts, hooks: Sequence[Resolved], label_size: int, has_mixed_types: bool
    ) -> None:
        self._spec = spec
        self._has_mixed_types = has_mixed_types
        self._label_size = label_size
        self._facts = facts
        self._hooks = [hook.placements for hook in hooks]
        self._pairs_by_call = pairs_by_call(spec)
        absent = (name for hook in hooks for name in hook.absent)
        self._functions = function_printer(itertools.chain(*self._hooks), absent)
        self._skips = plan_for_skips(spec, self._hooks, facts)
        self._model = self._find_model()
        self._skipped = [Skipped(self._hooks[0][0].target, what) for what in self._skips.unseen]

    def _end_of(self, placements: tuple[Placement, ...]) -> Placement | None:
        if self._pairs_by_call:
            return next(iter(placements[0].at_exits()), replace(placements[0], at_return=True))
        return placements[1] if self._spec.until else None

    def _fit(self, placements: tuple[Placement, ...], end: Placement | None = None) -> _Fitting:
        first, end = placements[0], end or self._end_of(placements)
        hooks = first, end, placements[1] if self._spec.release else None
        probe = check_probe(
            self._spec, self._facts, self._functions, *hooks, self._skips, self._label_size, self._has_mixed_types
        )
        return _Fitting(placements, probe, lay_out_probe(probe, self._spec, self._facts))

    def _find_model(self) -> _Fitting:
        errors = []
        candidates = itertools.product(*map(_model_candidates, self._hooks))
        for placements in itertools.islice(candidates, _MOST_MODELS_TRIED):
            try:
                return self._fit(placements)
            except ProbeError as error:
                errors.append(error)
        raise errors[0]

    def _fitted(self, hook: int, placement: Placement) -> _Fitting:
        """The model with one hook moved to another placement. Raises ProbeError if the two do not agree."""
        model = self._model
        if placement is model.placements[hook]:
            return model
        placements = list(model.placements)
        placements[hook] = placement
        fitting = self._fit(tuple(placements))
        agrees = fitting.layout.shared == model.layout.shared
        # With `until`, any end may close any start, so neither may depend on where the other is.
        if self._spec.until and hook == 0:
            agrees = agrees and fitting.probe.recording == model.probe.recording
        elif self._spec.until:
            agrees = agrees and fitting.probe.start == model.probe.start
        if not agrees and placement.site.entry.copy and placement.site.retval and not self._has_mixed_types:
            raise _TypesDiffer
        if not agrees:
            names = f"{model.placements[hook].site.function} and {placement.site.function}"
            raise mismatch(
                f"the types that this probe reads differ between {names}",
                "cast them to one type with .as(), or make two probes",
            )
        return fitting

    def _fittings(self, hook: int) -> Iterator[_Fitting]:
        """A fitting for each placement of one hook. What the user did not name in a binary fails alone."""
        for placement in self._hooks[hook]:
            try:
                yield self._fitted(hook, placement)
            except ProbeError as error:
                if not _may_fail_alone(placement) or error.reason is Reason.RESOURCES:
                    raise
                self._skipped.append(
                    Skipped(
                        placement.target, f"{placement.site.other_copy or placement.site.function} ({error.message})"
                    )
                )

    def _emitter(self, fitting: _Fitting) -> Programs:
        is_linkable = fitting.placements[0].site.entry.multi_link is not None
        return Programs(fitting.probe, fitting.layout, self._facts, is_linkable)

    def _at_exits(self, fitting: _Fitting) -> list[Program]:
        """A program for each exit of a site, the first exit's last. Exits of one kind have the same code."""
        bodies: dict[object, str] = {}
        programs: list[Program] = []
        for end in fitting.placements[0].at_exits():
            kind = end.exit and end.exit.call_id
            if kind not in bodies:
                there = self._fit(fitting.placements, end) if bodies else fitting
                bodies[kind] = self._emitter(there).recording(end.point.verdict)
            programs.insert(0, Program(end, bodies[kind], is_end=True))
        return programs

    def _programs(self, fitting: _Fitting, hook: int) -> tuple[Program, ...]:
        """The programs that go on the site of one of a fitting's hooks."""
        emit = self._emitter(fitting)
        first, end = fitting.placements[0], self._end_of(fitting.placements)
        if hook == 1 and self._spec.release:
            release = fitting.placements[1]
            return (Program(release, emit.release(release.point.verdict), is_end=True),)
        if end is None:
            return (Program(first, emit.recording(first.point.verdict), is_end=False),)
        programs = self._at_exits(fitting) if self._pairs_by_call else []
        if hook == 1:
            programs.append(Program(end, emit.recording(end.point.verdict), is_end=True))
        if hook == 0:
            programs.append(Program(first, emit.start(first.point.verdict), is_end=False))
        return tuple(programs)

    def _end_at_same_hook(self, start: _Fitting, ends: Sequence[_Fitting]) -> _Fitting | None:
        """The end of `until` that can share one program with a start, so that the kernel calls one less."""
        first = start.placements[0]
        if self._spec.release or first.source != "rawtracepoint" or not start.layout.fits_one_program:
            return None
        at_same_hook = (end for end in ends if end.placements[1].point == first.point)
        return next((end for end in at_same_hook if end.layout.fits_one_program), None)

    def _waiting_labels(self) -> WaitingLabels | None:
        calls, spec = self._model.layout.shared.calls, self._spec
        is_keyed_by_thread = not spec.may_end_elsewhere or Term("tid") in spec.hooks[0].key
        is_in_thread = is_keyed_by_thread and not self._model.placements[0].site.is_go
        return waiting_labels(self._model.probe.recording, calls, is_in_thread) if calls else None

    def compile(self) -> CompiledProbe:
        ends = list(self._fittings(1)) if len(self._hooks) > 1 else []
        starts = list(self._fittings(0))
        lone_ends = list(ends)
        of_starts: list[tuple[int, tuple[Program, ...]]] = []
        for start in starts:
            if end := self._end_at_same_hook(start, ends):
                first = start.placements[0]
                lone_ends = [other for other in lone_ends if other is not end]
                body = self._emitter(start).after_end(self._emitter(end), first.point.verdict)
                of_starts.append((0, (Program(first, body, is_end=False),)))
            else:
                of_starts.append((0, self._programs(start, 0)))
        programs = [*((1, self._programs(end, 1)) for end in lone_ends), *of_starts]
        used = [tuple(start.placements[0] for start in starts)]
        if len(self._hooks) > 1:
            used.append(tuple(end.placements[1] for end in ends))
        model, emit = self._model, self._emitter(self._model)
        return CompiledProbe(
            model.layout.shared,
            tuple(programs),
            emit.sweeper(),
            emit.skip_detector(),
            emit.keeper(),
            self._waiting_labels(),
            tuple(used),
            self._skips.watches,
            tuple(self._skipped),
            _programs_of_peers(model.probe, emit, self._facts),
        )


def _compile_requests(spec: ProbeSpec, facts: Facts, hook: Resolved, label_size: int) -> CompiledProbe:
    """A request is the same at all of its source's sites, so any of them serves to check it."""
    first, functions = hook.placements[0], function_printer(hook.placements)
    probe = check_probe(spec, facts, functions, first, first, None, SkipPlan(), label_size, has_mixed_types=False)
    layout = lay_out_probe(probe, spec, facts)
    emit, programs = RequestPrograms(probe, layout, facts), []
    for entry in hook.placements:
        statements = [(each, each.exit and each.exit.statement) for each in entry.at_exits()]
        statements.append((entry, entry.site.statement))
        programs.append((0, tuple(Program(each, emit.hook(it), is_end=False) for each, it in statements if it)))
    assert layout.shared.calls
    labels = waiting_labels(probe.recording, layout.shared.calls, is_in_thread=False)
    return CompiledProbe(
        layout.shared,
        tuple(programs),
        emit.sweeper(),
        skip_detector=None,
        keeper=None,
        waiting_labels=labels,
        placements=(hook.placements,),
        watches=None,
        skipped=(),
        of_peers=_programs_of_peers(probe, emit, facts),
    )


def _compile(spec: ProbeSpec, facts: Facts, hooks: Sequence[Resolved], label_size: int) -> CompiledProbe:
    if spec.follows_requests:
        return _compile_requests(spec, facts, hooks[0], label_size)
    try:
        return _Compiler(spec, facts, hooks, label_size, has_mixed_types=False).compile()
    except _TypesDiffer:
        return _Compiler(spec, facts, hooks, label_size, has_mixed_types=True).compile()


def compile_probe(spec: ProbeSpec, facts: Facts, hooks: Sequence[Resolved]) -> CompiledProbe:
    """Check, lay out and emit a probe at the placements of its own hook and of its `until`. Raises ProbeError.

    If long labels would make the probe too large, it gets short ones. Either way, a label that was cut says so.
    """
    try:
        compiled = _compile(spec, facts, hooks, PRINTED_STRING_SIZE)
        keys = (metric.slots.key for metric in compiled.layout.metrics if metric.slots)
        if sum(len(key.long_strings()) for key in keys) <= _MOST_LONG_STRINGS:
            return compiled
    except ProbeError as error:
        if error.reason is not Reason.LIMIT:
            raise
    return _compile(spec, facts, hooks, STRING_SIZE)
