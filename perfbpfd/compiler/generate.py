"""The programs of a probe at one site, or at one pair of sites."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from perfbpfd.base.errors import Place, ProbeError, Problem, Reason, mismatch
from perfbpfd.compiler import matching
from perfbpfd.compiler.arena import CGROUP_NAME_SIZE, Arena
from perfbpfd.compiler.capture import capture, store
from perfbpfd.compiler.filters import Table, emit_clause
from perfbpfd.compiler.scope import EndScope, Scope, Want
from perfbpfd.config.spec import HookSpec, ProbeSpec
from perfbpfd.decoders.base import need_number
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.language.code import Code
from perfbpfd.language.columns import Captured
from perfbpfd.language.layout import WORD, Layout
from perfbpfd.language.syntax import LATE_TERMS, Filter, terms
from perfbpfd.language.values import Printer
from perfbpfd.measures import measures
from perfbpfd.sources.base import AttachPoint, Site
from perfbpfd.sources.terms import COMM

EVENT_STRING_SIZE = 256
# Of the 512 bytes of stack, what is left is for the compiler.
_FRAME_ON_STACK = 256
_CGROUP_WORK_WORDS = CGROUP_NAME_SIZE // WORD + 18
_LONGEST_TEXT_WORDS = 128
_LARGEST_ARENA = 1 << 28


@dataclass(frozen=True)
class Recording:
    """All that the daemon needs to read a probe. Every site of the probe must agree on it."""

    arena: Arena
    key: Captured | None
    event: Captured | None
    table: tuple[int, ...]
    uses_cgroups: bool


@dataclass(frozen=True)
class Anchor:
    """Which of a site's points a program goes on."""

    site: Site
    at_return: bool = False

    @property
    def point(self) -> AttachPoint:
        return self.site.exit if self.at_return and self.site.exit else self.site.entry


@contextlib.contextmanager
def _at(place: Place) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise problem.at(place) from None


class Programs:
    """`first` is the body for the first or only hook; `last` for the second, if there is one."""

    def __init__(self, spec: ProbeSpec, facts: Facts, functions: Printer, start: Anchor, end: Anchor | None) -> None:
        assert isinstance(spec.body, HookSpec)
        self._spec, self._body, self._facts = spec, spec.body, facts
        self._table = Table()
        self._text_size = 0
        self._match: Layout | None = None
        self._call: Layout | None = None
        self._key: Captured | None = None
        self._event: Captured | None = None
        self._anchors = [anchor for anchor in (start, end) if anchor]

        def code(anchor: Anchor) -> Code:
            return Code(KernelTypes(facts, anchor.site.module), facts.machine)

        first = Scope(code(start), start.site, functions, start.at_return)
        scopes = [first]
        if end is None:
            self._filter(first, self._body.filter, self._body.filter_place)
            self._record(first, first)
        else:
            last = EndScope(code(end), end.site, functions, end.at_return, start=first)
            last.late = LATE_TERMS - {"retval"} if start.at_return else LATE_TERMS
            last.rereads = spec.until is None and start.site.keeps_memory
            self._pair(first, last)
            scopes.append(last)

        frames = [self._frame(records=scope is scopes[-1]) for scope in scopes]
        self.recording = self._recording(frames, any(scope.code.uses_cgroups for scope in scopes))
        bodies = [self._assemble(*parts) for parts in zip(scopes, frames, self._anchors, strict=True)]
        self.first, self.last = bodies[0], bodies[-1]

    def _filter(self, scope: Scope, clauses: Filter, place: Place) -> None:
        if clauses:
            scope.code.once("table", "(u64)&A->tables[(ONCE(A->bank) & 1) * (COUNT(A->tables) / 2)]")
        with _at(place):
            for clause in clauses:
                self._text_size = max(self._text_size, emit_clause(scope, self._table, clause))

    def _pair(self, first: Scope, last: EndScope) -> None:
        spec, body, until = self._spec, self._body, self._spec.until
        late = tuple(clause for clause in body.filter if any(terms(part.left) & last.late for part in clause))
        self._call = last.call
        self._call.add("since")
        self._call.add("thread")
        if spec.metrics[0].measure.kind == "latency" or any("latency" in terms(expr) for expr in spec.expressions()):
            last.code.once("ended", "now()")

        if until is None:
            self._match = Layout("match")
            self._match.add("id")
            for n, scope in enumerate((first, last)):
                self._call_id(scope, n)
            first.code.emit("FORGET_CALL();")
        self._filter(first, tuple(clause for clause in body.filter if clause not in late), body.filter_place)
        if until:
            self._match = self._join(first, body, "LEAVE(read_fault)")
            if self._join(last.own(), until, "LEAVE(unmatched)") != self._match:
                with _at(until.targets.place):
                    raise mismatch("the two keys differ in kind", "pair numbers with numbers and strings with strings")

        last.code.emit(f"if (!{'TAKE_FROM_MAP' if until else 'TAKE_CALL'}()) LEAVE(unmatched);")
        if "ended" in last.code.preamble:
            last.code.emit("u64 latency = ended - F->call.since;")
            last.code.emit("if (FAILED(latency) || !F->call.since) LEAVE(negative);")
        self._filter(last, late, body.filter_place)
        if until:
            self._filter(last.own(), until.filter, until.filter_place)
        self._record(last, last.own())

        # A start is tied to its thread, and ends with it, unless a key of the user's says otherwise.
        first.code.emit(f"F->call.thread = {0 if body.key else first.term('tid').code};", "F->call.since = now();")
        again = "filtered, 0" if spec.restart == "keep" else "restarted, 1"
        first.code.emit(f"SAVE_IN_MAP({again});" if until else "SAVE_CALL();")

    @staticmethod
    def _call_id(scope: Scope, end: int) -> None:
        """Thread, stack depth and site. The depth tells nested calls apart, and the idle tasks, which share tid 0."""
        frame = scope.site.frames[end](scope.code).code if scope.site.frames else "0ULL"
        scope.code.emit(f"F->match.id = ({scope.term('tid').code} << 40 | {frame} << 24 >> 24) ^ SITE;")

    @staticmethod
    def _join(scope: Scope, end: HookSpec, on_fault: str) -> Layout:
        layout = Layout("match")
        if not end.key:
            thread = scope.term("tid").code
            scope.code.emit(f"F->match.{layout.add('f0')} = {thread} ?: ~cpu_number();")
        with _at(end.targets.place):
            for expr in end.key:
                _, fault = store(scope, layout, scope.read(expr, Want.NUMBER, matching.STRING_SIZE))
                scope.code.emit(f"if (FAILED({fault or 0})) {on_fault};")
        return layout

    def _record(self, scope: Scope, until_scope: Scope) -> None:
        spec, code = self._spec, scope.code
        measure = measures()[spec.metrics[0].measure.kind]
        amount = "0"
        if spec.metrics[0].measure.value:
            with _at(spec.metrics[0].measure.place):
                value = need_number(scope.read(spec.metrics[0].measure.value, Want.NUMBER, WORD), "a measure")
            amount = code.let(value.code)
            code.emit(f"if (FAILED({value.fault or 0})) LEAVE(read_fault);")
            if value.signed and not measure.allows_negative:
                code.emit(f"if ((s64){amount} < 0) LEAVE(negative);")
        labels = [(scope, column) for column in self._body.labels]
        labels += [(until_scope, column) for column in (spec.until.labels if spec.until else ())]
        if labels:
            self._key = capture(Layout("key"), labels, matching.STRING_SIZE)
        code.emit(f"u64 *series = {'FIND_SERIES()' if labels else 'CPU->home'};")
        measure.update(code, spec.metrics[0].measure, amount)
        if spec.events:
            layout = Layout("event")
            code.emit(f"F->event.{layout.add('time')} = now();")
            self._event = capture(layout, [(scope, column) for column in spec.events], EVENT_STRING_SIZE)
            code.emit(
                "if (ring_output(ctx, MAP(EVENTS), THIS_CPU, &F->event, sizeof(F->event))) LEAVE(events_lost);",
                "BOOK(events_sent);",
            )

    def _frame(self, records: bool) -> Layout:
        frame = Layout("frame")
        recorded = [captured.layout for captured in (self._key, self._event) if captured and records]
        for layout in filter(None, (self._match, self._call, *recorded)):
            frame.add(layout.name, inner=layout)
        frame.add("text", max(self._text_size // WORD, 1))
        return frame

    @property
    def _exclusive(self) -> bool:
        return all(anchor.point.exclusive for anchor in self._anchors)

    def _recording(self, frames: list[Layout], uses_cgroups: bool) -> Recording:
        spec, table = self._spec, self._table.finished()
        if uses_cgroups and self._facts.cgroup_root is None:
            raise ProbeError(
                Reason.UNSUPPORTED,
                "cgroup, unit, container_id and pod_uid need cgroup v2, which is not mounted",
                "boot with systemd.unified_cgroup_hierarchy=1",
            )
        # Room for the longest strings that a filter may have, so that new values never need new maps.
        spare = _LONGEST_TEXT_WORDS if self._text_size > COMM.size else 0
        sizes = (frame.words + (spare - self._text_size // WORD if spare else 0) for frame in frames)
        needs = [words for words in sizes if words * WORD > _FRAME_ON_STACK]
        spread = max((column.printer.spread for column in self._key.columns), default=1) if self._key else 0
        arena = Arena(
            cpus=self._facts.cpu_count,
            series_words=measures()[spec.metrics[0].measure.kind].columns(spec.metrics[0].measure),
            table_words=(self._table.entries + 1) * (1 + 2 * spare) if spare else len(table),
            scratch_words=max([*needs, _CGROUP_WORK_WORDS if uses_cgroups else 0]),
            scratch_levels=2 if self._exclusive else 8,
            key=self._key.layout if self._key else None,
            # Several raw keys may print alike, and dead ones wait for a sweep.
            capacity=2 * spread * spec.max_series + 64,
            match=self._match,
            call=self._call,
            by_thread=self._match is not None and spec.until is None,
        )
        if arena.layout.size > _LARGEST_ARENA:
            raise ProbeError(
                Reason.LIMIT,
                f"its series would take {arena.layout.size >> 20} MiB; the limit is {_LARGEST_ARENA >> 20}",
                "lower max_series, or use fewer buckets",
            )
        return Recording(arena, self._key, self._event, table, uses_cgroups)

    def _opening(self, *layouts: Layout) -> list[str]:
        declarations: dict[str, str] = {}
        for layout in (self.recording.arena.layout, *layouts):
            declarations.update(layout.declarations())
        return [*declarations.values(), "struct arena *A = THE_ARENA;"]

    def _assemble(self, scope: Scope, frame: Layout, anchor: Anchor) -> str:
        lines = self._opening(frame)
        lines += [
            f"enum {{ EXCLUSIVE = {self._exclusive:d}, LABELLED = {self._key is not None:d} }};",
            "u64 word;",
        ]
        opens_pair = self._match is not None and not isinstance(scope, EndScope)
        if opens_pair:
            lines.append("BOOK(hits);")
        verdict = f"return {anchor.point.verdict};"
        if frame.size > _FRAME_ON_STACK:
            # An end that finds no room leaves its start pending, to be booked when it is swept.
            refusal = "BOOK(unmatched);" if isinstance(scope, EndScope) else "BOOK(busy);"
            lines += ["struct scratch *block;", f"if (!CLAIM(block)) {{ {refusal} {verdict} }}"]
            lines.append("struct frame *F = (void *)block->words;")
            verdict = "RELEASE(block); " + verdict
        else:
            lines.append("struct frame frame, *F = &frame;")
        lines += [f"u64 {name} = {value};" for name, value in scope.code.preamble.items()]
        return "\n".join((*lines, *scope.code.lines, f"out: {verdict}"))

    @property
    def sweeper(self) -> str | None:
        """The body of the program that closes an abandoned start. Its argument picks the book."""
        arena = self.recording.arena
        if arena.call is None:
            return None
        sweep = "SWEEP_CALL()" if arena.by_thread else "SWEEP_MAP()"
        ending = [f"if ({sweep}) ATOMIC_ADD(A->swept[*(u64 *)ctx & 1], 1);", "return 0;"]
        return "\n".join((*self._opening(arena.call), *ending))
