"""One program on one point."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from perfbpfd.attach import attach, set_bpf
from perfbpfd.kernel import bpf, perf
from perfbpfd.kernel.program_info import statistics
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.sources.base import AttachPoint
from perfbpfd.state.handover import EVENT_ROLE, PROGRAM_ROLE


@dataclass
class Attachment:
    """`event` is a perf event or a link. `name` stands for the point and the code together."""

    name: str
    point: AttachPoint
    program: Handle
    event: Handle

    @classmethod
    def open(cls, name: str, point: AttachPoint, program: Handle) -> Attachment:
        """Takes over the program, and closes it if attaching fails."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(program)
            event = (
                attach(point.open_event, program)
                if point.open_event
                else bpf.open_raw_tracepoint(program, point.raw_tracepoint)
            )
            undo.enter_context(event)
            if point.sampled_cpu is not None:
                perf.enable(event)
            undo.pop_all()
        return cls(name, point, program, event)

    @classmethod
    def adopt(cls, name: str, point: AttachPoint, inherited: dict[str, Handle]) -> Attachment | None:
        """Takes the last daemon's descriptors out of `inherited`, if they are there and work."""
        if not inherited.keys() >= {PROGRAM_ROLE + name, EVENT_ROLE + name}:
            return None
        adopted = cls(name, point, inherited[PROGRAM_ROLE + name], inherited[EVENT_ROLE + name])
        try:
            adopted.misses()  # fails for anything but a program
            if point.open_event:
                set_bpf(adopted.event, adopted.program)
            if not adopted.is_alive():
                return None
        except OSError:
            return None
        for role in adopted.roles:
            del inherited[role]
        return adopted

    @property
    def roles(self) -> dict[str, Handle]:
        return {EVENT_ROLE + self.name: self.event, PROGRAM_ROLE + self.name: self.program}

    def is_alive(self) -> bool:
        return self.point.sampled_cpu is None or perf.is_running(self.event, self.point.sampled_cpu)

    def misses(self) -> int:
        return statistics(self.program).misses
