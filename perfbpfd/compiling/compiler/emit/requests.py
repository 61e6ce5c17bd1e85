"""The programs of a probe with the source `request`. Each hook has a few lines of its own, and all share routines."""

from __future__ import annotations

import functools
import itertools

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.expressions import Expressions
from perfbpfd.compiling.compiler.emit.filters import emit_filter, emit_test_of_connection
from perfbpfd.compiling.compiler.emit.items import fill_key
from perfbpfd.compiling.compiler.emit.programs import Programs, save_values
from perfbpfd.compiling.compiler.emit.writer import Writer
from perfbpfd.compiling.compiler.layout.frames import Frame
from perfbpfd.compiling.compiler.layout.probe import ProbeLayout
from perfbpfd.compiling.compiler.routines import Routine, with_routines
from perfbpfd.host.facts import Facts
from perfbpfd.probes.language import nodes
from perfbpfd.probes.protocols.base import Common
from perfbpfd.probes.sources import socket_hooks
from perfbpfd.probes.sources.base import Statement


def _is_about_connection(clause: tree.Clause) -> bool:
    parts = (part for subject in clause for part in subject.node.walk())
    return all(part.position <= Common.PORT for part in parts if isinstance(part, nodes.RequestWord))


class RequestPrograms(Programs):
    """A request is saved and recorded as any start and its end are. A parser decides when."""

    def __init__(self, probe: tree.CheckedProbe, layout: ProbeLayout, facts: Facts) -> None:
        super().__init__(probe, layout, facts)
        assert probe.start and layout.start_frame and layout.shared.calls and layout.shared.requests
        self._start, self._start_frame = probe.start, layout.start_frame
        self._calls, self._requests = layout.shared.calls, layout.shared.requests

    def hook(self, statement: Statement) -> str:
        """The program that runs one of the prelude's macros for a hook."""
        return with_routines(self.statement(statement, definitions=self._definitions), self._routines)

    @functools.cached_property
    def _definitions(self) -> list[str]:
        """The names that the prelude's requests/hooks.h expects."""
        protocol = self._requests.protocol
        constants = {
            **socket_hooks.kernel_constants(self._types),
            "KEEPS": self._requests.keeps,
            "IS_IN_ORDER": protocol.is_in_order,
            "FOLLOWS_TLS": self._requests.follows_tls,
        }
        enumerators = ", ".join(f"{name} = {value:d}" for name, value in constants.items())
        return [f"enum {{ {enumerators} }};", "#undef PROTOCOL", f"#define PROTOCOL(name) {protocol.name}_##name"]

    @functools.cached_property
    def _routines(self) -> dict[Routine, str]:
        protocol, run = self._requests.protocol, "(struct run *)ctx"
        scan = {Routine.SCAN: f"RETURN_WHETHER_DONE({protocol.name}_scan(({run})->W));"}
        opening = "\n".join((*self._opening(), *self._definitions))
        return {
            **(scan if protocol.has_scan else {}),
            Routine.TAKE_UP: f"{opening}\ntake_up({run}, HOW);\nreturn 0;",
            Routine.CONCLUDE: f"{opening}\nconclude({run}, HOW);\nreturn 0;",
            Routine.STEP: f"RETURN_WHETHER_DONE(step({run}));",
            Routine.PARSE: f"return parse({run}, {protocol.name}_read, {self._requests.keeps});",
            Routine.SEEK: f"RETURN_WHETHER_DONE(seek(({run})->W));",
            Routine.FLUSH: f"RETURN_WHETHER_DONE(flush_one({run}, {protocol.is_in_order:d}));",
            Routine.START: self._save(),
            Routine.END: self._end(),
            Routine.DROP: self._drop(),
            Routine.NOTE: self._note(),
            Routine.DESCRIBE: self._describe(),
        }

    def _reader(self, frame: Frame, is_end: bool = False) -> Expressions:
        saved, entries = self._calls.saved if is_end else (), self._shared.table.node_entries
        return Expressions(Writer(), saved, frame.rooms, entries, is_end and self._probe.saves_absent_values)

    def _save(self) -> str:
        reader = self._reader(self._start_frame)
        reader.out.add("BOOK(hits);")
        emit_filter(reader, self._start.filter, self._shared.table.start_entries)
        save_values(reader, self._start, self._calls, of_stack=True)
        save_values(reader, self._start, self._calls, of_stack=False)
        fill_key(reader, self._start.key, self._calls.match, "LOSE_IF_FAILED")
        reader.store(self._start.thread, "F->call.thread")
        reader.out.add("F->call.since = R[REQUEST_SINCE];")
        # Only a query that is sent again has the key of an earlier one.
        if not self._shared.cells:
            reader.out.add("SAVE_IN_MAP(unanswered, true);")
        elif self._requests.protocol.is_in_order:
            reader.out.add("SAVE_CALL(unanswered);")
        else:
            reader.out.add("FORGET_CALL(unanswered);", "SAVE_CALL(unanswered);")
        return self._routine(reader.out, self._start_frame)

    def _take(self, reader: Expressions) -> None:
        """Leave if the request has no start, as when the filter has turned it away."""
        fill_key(reader, self._start.key, self._calls.match, "LOSE_IF_FAILED")
        reader.out.add(f"if (!{'TAKE_CALL()' if self._shared.cells else 'TAKE_FROM_MAP()'}) goto out;")

    def _end(self) -> str:
        reader = self._reader(self._layout.recording_frame, is_end=True)
        self._take(reader)
        reader.out.add("u64 latency = R[REQUEST_TIME] - F->call.since;", "CHECK_LATENCY(latency);")
        emit_filter(reader, self._probe.recording.filter, self._shared.table.recording_entries)
        self._record(reader)
        return self._routine(reader.out, self._layout.recording_frame)

    def _drop(self) -> str:
        reader = self._reader(self._start_frame)
        self._take(reader)
        reader.out.add("BOOK_LOSS(W->drop);")
        return self._routine(reader.out, self._start_frame)

    def _note(self) -> str:
        """Book a connection's gap or loss, unless the filter would turn away any request on that connection."""
        reader, entries = self._reader(self._start_frame), iter(self._shared.table.start_entries)
        for clause in self._start.filter:
            of_clause = list(itertools.islice(entries, sum(len(subject.tests) for subject in clause)))
            if _is_about_connection(clause):
                emit_test_of_connection(reader, clause, of_clause)
        reader.out.add("BOOK_GAP(W->gap);", "if (W->loss) { BOOK(hits); BOOK_LOSS(W->loss); }")
        return self._routine(reader.out, self._start_frame)

    def _describe(self) -> str:
        reader = self._reader(self._start_frame)
        reader.out.add("R[REQUEST_SK] = W->other.ends.sk;")
        for member, node in socket_hooks.description(self._types, nodes.RequestWord(Common.SK)).items():
            with reader.out.block():
                reader.store(node, f"W->{member}")
        return self._routine(reader.out, self._start_frame)

    def _routine(self, out: Writer, frame: Frame) -> str:
        """Surround a routine's statements with the names that the prelude expects."""
        return "\n".join(
            (
                "struct run *run = (struct run *)ctx;",
                "{",
                f"__label__ {', '.join(('out', *out.labels))};",
                *self._opening(frame.struct),
                *self._untyped_macro(),
                "char *ctx = run->context;",
                "struct work *W = run->W;",
                "u64 *R = W->values;",
                "struct frame *F = (void *)(W + 1);",
                *out.lines(),
                "out: return 0;",
                "}",
            )
        )
