"""The bodies of a probe's programs: its hooks, its skip detector, and those that the daemon runs."""

from __future__ import annotations

from collections.abc import Iterable

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.description import Book
from perfbpfd.compiling.compiler.emit.expressions import Expressions
from perfbpfd.compiling.compiler.emit.filters import emit_filter, emit_when
from perfbpfd.compiling.compiler.emit.items import (
    emit_item,
    emit_replacement,
    emit_stack_id,
    fill_key,
    keeper_statement,
)
from perfbpfd.compiling.compiler.emit.metrics import read_for_metrics, update_metrics
from perfbpfd.compiling.compiler.emit.sampled import emit_sampled
from perfbpfd.compiling.compiler.emit.writer import Writer, declarations, literal
from perfbpfd.compiling.compiler.layout.frames import Frame
from perfbpfd.compiling.compiler.layout.probe import ProbeLayout
from perfbpfd.compiling.compiler.layout.records import CallLayout
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.kernel.features import DirectLoads
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.language.access import Operand
from perfbpfd.probes.language.layout import Layout
from perfbpfd.probes.language.nodes import KeptStack, Word
from perfbpfd.probes.sources.base import Statement

# The machines that never let a load pass an earlier load.
_KEEP_LOADS_IN_ORDER = ("x86_64",)


def save_values(reader: Expressions, start: tree.StartHook, calls: CallLayout, of_stack: bool) -> None:
    """Read what the start saves: either its user stack, or all else."""
    out = reader.out
    for saved, fields in zip(start.saved, calls.saved, strict=True):
        if isinstance(saved.node, KeptStack) != of_stack:
            continue
        value = reader.store(saved.node, f"F->call.{fields.value}")
        if fields.fault:
            out.add(f"F->call.{fields.fault} = {value.fault};")
        if fields.address:
            out.add(f"F->call.{fields.address} = {value.code};")


def _leave_if_inside(reader: Expressions, nesting: tree.Nesting) -> None:
    place, out = nesting.place, reader.out
    fields = {
        "nest.stack": place.stack,
        "nest.per": nesting.per,
        "outer.position": place.position,
        "outer.return_address": place.return_address,
    }
    for field, node in fields.items():
        if (value := reader.store(node, f"F->{field}")).statuses:
            out.add(f"LOSE_IF_FAILED({value.fault});")
    out.add("F->outer.id = CALL_ID;", f"LEAVE_IF_INSIDE({reader.word(place.return_slot).code});")


def _time_of_start(probe: tree.CheckedProbe, start: tree.StartHook) -> str:
    if probe.skip_check is None:
        return "now()"
    return f"TIME_OF_START({'SITE_NUMBER' if start.pairs_by_call else 0})"


def _check_skips(reader: Expressions, check: tree.SkipCheck, time: str) -> None:
    if check.migrations is None:
        reader.out.add(f"CHECK_SKIPS({time});")
        return
    at_start, at_end = (reader.word(node).code for node in check.migrations)
    reader.out.add(f"CHECK_SKIPS_OF_CALL({time}, {at_start} == {at_end}, {check.loses_returns:d});")


def _leave_unless(guard: Word | None, verdict: int) -> list[str]:
    if guard is None:
        return []
    out = Writer()
    holds = Expressions(out, (), {}, {}).word(guard)
    return ["{", *out.lines(), f"if (!{holds.code} || FAILED({holds.fault})) return {verdict};", "}"]


class Programs:
    """Emits the programs of one checked probe, for one kernel. A `verdict` is what the program returns."""

    def __init__(
        self, probe: tree.CheckedProbe, layout: ProbeLayout, facts: Facts, may_serve_many_sites: bool = False
    ) -> None:
        self._probe = probe
        self._layout = layout
        self._shared = layout.shared
        self._machine = facts.machine
        self._types = KernelTypes(facts)
        self._direct_loads = facts.direct_loads or DirectLoads(0, 0)
        self._may_serve_many_sites = may_serve_many_sites

    def start(self, verdict: int) -> str:
        """The first of two hooks."""
        start, calls, frame = self._probe.start, self._shared.calls, self._layout.start_frame
        assert start and calls and frame
        out = Writer()
        reader = Expressions(out, (), frame.rooms, self._shared.table.node_entries)
        if start.pairs_by_call:
            # Even an entry that is filtered proves that an earlier call with its id is over.
            fill_key(reader, start.key, calls.match, "LOSE_IF_FAILED")
            out.add("ABANDON_CALL(missed_return);" if start.nesting else "FORGET_CALL(missed_return);")
        if start.nesting:
            _leave_if_inside(reader, start.nesting)
        emit_filter(reader, start.filter, self._shared.table.start_entries)
        # The stack comes first, so that the verifier carries no other value through the code that takes it.
        save_values(reader, start, calls, of_stack=True)
        if not start.pairs_by_call:
            lose = "LOSE_IF_LONG_OR_FAILED" if start.may_have_long_key else "LOSE_IF_FAILED"
            fill_key(reader, start.key, calls.match, lose)
        save_values(reader, start, calls, of_stack=False)
        reader.store(start.thread, "F->call.thread")
        # The clock is read last, so that the latency leaves out as much of this program as it can.
        out.add(f"F->call.since = {_time_of_start(self._probe, start)};")
        if start.pairs_by_call:
            out.add("SAVE_OUTERMOST_CALL();" if start.nesting else "SAVE_CALL(missed_return);")
        elif self._shared.cells:
            out.add("FORGET_CALL(restarted);", "SAVE_CALL(restarted);")
        elif start.replaces:
            out.add("SAVE_IN_MAP(restarted, true);")
        else:
            out.add("SAVE_IN_MAP(filtered, false);")
        return self._body(out, frame, verdict, counts_hits=True, if_no_room=Book.BUSY, guard=self._probe.guard)

    def recording(self, verdict: int | None) -> str:
        """A probe's only hook, or the second of two. With no verdict, the program goes on after it."""
        start, hook, shared = self._probe.start, self._probe.recording, self._shared
        out = Writer()
        saved = shared.calls.saved if shared.calls else ()
        rooms = self._layout.recording_frame.rooms
        reader = Expressions(out, saved, rooms, shared.table.node_entries, self._probe.saves_absent_values)
        if start and shared.calls:
            # A cell is so quick that the clock can wait, and an end that finds no start then needs none.
            if hook.uses_latency and not shared.cells:
                out.hoisted("ended", "now()")
            emit_when(reader, hook.when, shared.table.when_entries)
            fill_key(reader, hook.key, shared.calls.match, "UNMATCHED_IF_FAILED")
            take = "TAKE_CALL()" if shared.cells else "TAKE_FROM_MAP()"
            # With `outstanding`, that book is for the ends of items.
            out.add(f"if (!{take}) {'goto out' if hook.items else 'LEAVE(unmatched)'};")
            if hook.uses_latency and shared.cells:
                out.add("u64 ended = now();")
            if start.nesting:
                out.add("FORGET_OUTER(&F->call);")
            if hook.uses_latency:
                out.add("u64 latency = ended - F->call.since;", "CHECK_LATENCY(latency);")
        if hook.items and shared.items:
            emit_replacement(reader, hook.items, shared.items, has_start=start is not None)
        emit_filter(reader, hook.filter, shared.table.recording_entries)
        if start and self._layout.has_frame_in_scratch:
            out.add("CHECK_NONE_SINCE_START(crowded, busy);")
        if self._probe.holding_off_id:
            out.add("CHECK_NONE_SINCE_START(held_off, skipped);")
        if self._probe.skip_check:
            _check_skips(reader, self._probe.skip_check, "ended" if hook.uses_latency else "now()")
        self._record(reader)
        # An end that finds no room leaves its start pending, to be booked by the next end or by the sweeper.
        if_no_room = Book.UNMATCHED if start else Book.BUSY
        guard = None if start else self._probe.guard
        return self._body(
            out, self._layout.recording_frame, verdict, counts_hits=False, if_no_room=if_no_room, guard=guard
        )

    def _record(self, reader: Expressions) -> None:
        """Record a hit that has passed the filter."""
        hook, shared = self._probe.recording, self._shared
        is_sampled = f"IS_SAMPLED({hook.sample})"
        if hook.items and shared.items:
            is_sampled = reader.out.variable(f"SETTLE({is_sampled})") if hook.sample > 1 else "1"
            stack_id = emit_stack_id(reader, hook.items, is_sampled)
            values = read_for_metrics(reader, hook, shared.metrics)
            emit_item(reader, hook.items, shared.items, stack_id)
        else:
            values = read_for_metrics(reader, hook, shared.metrics)
        update_metrics(reader, hook, shared.metrics, values)
        emit_sampled(reader, hook, shared, values, is_sampled)

    def release(self, verdict: int) -> str:
        """The hook that ends an item of `outstanding`."""
        release, items, frame = self._probe.release, self._shared.items, self._layout.release_frame
        assert release and items and frame
        out = Writer()
        reader = Expressions(out, (), frame.rooms, self._shared.table.node_entries)
        emit_when(reader, release.when, self._shared.table.when_entries)
        fill_key(reader, release.key, items.key, "UNMATCHED_IF_FAILED")
        out.add("if (!END_ITEM(ANY_TIME)) LEAVE(unmatched);")
        return self._body(out, frame, verdict, counts_hits=False, if_no_room=Book.UNMATCHED)

    def keeper(self) -> str | None:
        """The program by which the daemon tends the maps of `outstanding`."""
        items, layout = self._probe.recording.items, self._shared.items
        if items is None or layout is None:
            return None
        lines = self._opening(*layout.structs)
        lines.append("struct { struct item_key item_key; } frame, *F = &frame;")
        return "\n".join((*lines, keeper_statement(items)))

    def after_end(self, end: Programs, verdict: int) -> str:
        """The start, in one program with an end at the same hook. Only the start looks at the probe's switch."""
        return "\n".join(
            ("{", end.recording(None), "}", f"if (!IS_SWITCHED_ON) return {verdict};", "{", self.start(verdict), "}")
        )

    def sweeper(self) -> str | None:
        """The program that the daemon runs to close an abandoned start. Its argument picks the book."""
        start, calls = self._probe.start, self._shared.calls
        if start is None or calls is None:
            return None
        sweep = "SWEEP_CALL()" if self._shared.cells else "SWEEP_MAP()"
        lines = declarations(self._shared.arena, calls.call)
        lines += ["struct arena *A = THE_ARENA;", *self._constants()]
        if start.nesting:
            lines.append("FORGET_SWEPT_OUTER();")
        lines += [f"if ({sweep}) BOOK_SWEPT();", "return 0;"]
        return "\n".join(lines)

    def statement(self, statement: Statement, guard: Operand | None = None, definitions: Iterable[str] = ()) -> str:
        """A program that is one of the prelude's macros, which may need further definitions."""
        out = Writer()
        reader = Expressions(out, (), {}, {})
        arguments = [reader.word(operand(self._types).word).code for operand in statement.arguments]
        lines = [*self._opening(), *definitions, *_leave_unless(guard(self._types).word if guard else None, 0)]
        return "\n".join((*lines, *out.lines(), f"{statement.macro}({', '.join(arguments)});", "return 0;"))

    def _opening(self, *structs: Layout) -> list[str]:
        """The names that all of the prelude's macros expect."""
        declared = declarations(self._shared.arena, *structs)
        return [*declared, "struct arena *A = THE_ARENA;", *self._constants(), "u64 word;"]

    def skip_detector(self) -> str | None:
        """The program that notes when the kernel holds off the others, if the probe needs one."""
        if self._probe.holding_off_id is None:
            return None
        lines = declarations(self._shared.arena)
        lines += [
            "struct arena *A = THE_ARENA;",
            f"if (ARE_PROGRAMS_HELD_OFF({self._probe.holding_off_id})) NOTE(held_off);",
        ]
        return "\n".join((*lines, "return 0;"))

    def _constants(self) -> list[str]:
        """What the prelude's macros need to know of the probe and the kernel."""
        reorders_loads, cast = self._machine not in _KEEP_LOADS_IN_ORDER, self._direct_loads
        items = self._shared.items
        return [
            *([f"enum {{ HAS_GROUPS = {items.has_groups:d} }};"] if items else ()),
            f"enum {{ EXCLUSIVE = {self._probe.exclusive:d}, REORDERS_LOADS = {reorders_loads:d} }};",
            f"enum {{ CAST_FUNCTION = {cast.function}, CAST_STRUCT = {cast.struct} }};",
            f"const u64 LOWEST_IN_KERNEL = {literal(CONVENTIONS[self._machine].lowest_in_kernel)};",
        ]

    def _untyped_macro(self) -> list[str]:
        leave = " if (FAILED((u64)(status) << 4)) LEAVE(untyped)" if self._probe.may_be_untyped else ""
        return ["#undef LEAVE_IF_UNTYPED", f"#define LEAVE_IF_UNTYPED(status){leave}"]

    def _body(
        self,
        out: Writer,
        frame: Frame,
        verdict: int | None,
        counts_hits: bool,
        if_no_room: Book,
        guard: Word | None = None,
    ) -> str:
        """Surround a hook's statements with the names that the prelude expects, and with the way out."""
        structs = (frame.struct, *(self._shared.items.structs if self._shared.items else ()))
        lines = [f"__label__ {', '.join(('out', *out.labels))};", *self._opening(*structs), *self._untyped_macro()]
        if self._may_serve_many_sites:
            lines.append("u64 site_cookie = attach_cookie(ctx);")
        lines += _leave_unless(guard, verdict or 0)
        if counts_hits:
            lines.append("BOOK(hits);")
        if frame.is_on_stack:
            lines.append("struct frame frame, *F = &frame;")
            way_out = "out:;" if verdict is None else f"out: return {verdict};"
        else:
            note = "NOTE(crowded); " if self._probe.start else ""
            lines += [
                "struct scratch *block;",
                f"if (!CLAIM(block)) {{ {note}BOOK({if_no_room}); return {verdict}; }}",
                "struct frame *F = (void *)block->words;",
            ]
            way_out = f"out: RELEASE(block); return {verdict};"
        return "\n".join((*lines, *out.lines(), way_out))
