"""A program that is attached to the kernel."""

from __future__ import annotations

import contextlib

from perfbpfd.attach import attach, set_bpf
from perfbpfd.base.frozen import frozen
from perfbpfd.kernel import bpf, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.sources.base import AttachPoint


@frozen
class Attachment:
    """A loaded program, and the perf event or link that attaches it."""

    program: Handle
    event: Handle

    @classmethod
    def open(cls, point: AttachPoint, program: Handle) -> Attachment:
        """Attach a program. If that fails, the program is closed."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(program)
            if point.open_event:
                event = undo.enter_context(attach(point.open_event, program))
            elif point.open_link:
                event = undo.enter_context(point.open_link(program))
            else:
                event = undo.enter_context(bpf.open_raw_tracepoint(program, point.raw_tracepoint))
            if point.sampled_cpu is not None:
                perf.enable(event)
            undo.pop_all()
        return cls(program, event)

    def works_at(self, point: AttachPoint) -> bool:
        """Whether hits at this point still reach the program. A sampling event dies when its CPU goes offline."""
        if point.open_event:
            try:
                # The answer is EEXIST, unless a stored event has come back without its program.
                set_bpf(self.event, self.program)
            except OSError:
                return False
        return point.sampled_cpu is None or perf.is_running(self.event, point.sampled_cpu)

    def close(self) -> None:
        self.event.close()
        self.program.close()
