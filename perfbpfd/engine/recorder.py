"""What the two kinds of probe share: maps, a journal, and rings for events."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from perfbpfd.base.loop import Loop
from perfbpfd.base.text import digest
from perfbpfd.export.events import EventBus
from perfbpfd.export.snapshot import Family
from perfbpfd.kernel import bpf, cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.language.values import Topic
from perfbpfd.loaders.build import Build
from perfbpfd.readers.names import HostNames
from perfbpfd.readers.rings import RingReader
from perfbpfd.ringbuf import PerfRing, Records
from perfbpfd.state.handover import RING_ROLE
from perfbpfd.state.journal import Journal


@dataclass
class Reading:
    books: dict[str, int] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)
    families: tuple[Family, ...] = ()


class Recorder:
    """Made on the worker, which calls `open`; from `start` on it belongs to the loop. Owns its maps and journal."""

    def __init__(
        self, build: Build, maps: Mapping[int, bpf.Map], journal: Journal, names: HostNames, bus: EventBus
    ) -> None:
        self.plan, self.exports = build.plan, build.exports
        self.maps = maps
        self.journal = journal
        self.names = names
        self.readers: list[RingReader] = []
        self._ring_roles: list[Callable[[int], str]] = []
        self._bus = bus
        self._undo = contextlib.ExitStack()
        self._undo.callback(journal.close)
        for each in maps.values():
            self._undo.callback(each.handle.close)

    def open(self, build: Build, saved: dict[str, Any] | None, inherited: dict[str, Handle]) -> None:
        """`saved` is the last daemon's state, if the maps were its own. Its rings are taken out of `inherited`."""
        raise NotImplementedError

    def read(self) -> None:
        """Bring the ledgers up to date."""
        raise NotImplementedError

    def sweep(self) -> None:
        raise NotImplementedError

    def reading(self) -> Reading:
        raise NotImplementedError

    def forget_labels(self) -> None:
        """Names have changed: decode each key again when it next grows."""
        raise NotImplementedError

    def checkpoint(self) -> None:
        raise NotImplementedError

    def topics(self) -> set[Topic | None]:
        """The host's names that its labels and events depend on."""
        raise NotImplementedError

    def update(self, build: Build) -> None:
        """Take up a plan with the same fingerprint."""
        self.plan, self.exports = build.plan, build.exports

    def detached(self) -> None:
        """No hook is left."""

    @property
    def descriptors(self) -> dict[int, int]:
        return {placeholder: each.handle.fd for placeholder, each in self.maps.items()}

    @functools.cached_property
    def memory(self) -> int:
        rings = len(self.readers) * len(cpus.online()) * (self.plan.spec.ring_pages + 1) * mmap.PAGESIZE
        return rings + sum(bpf.charged_memory(each.handle) for each in self.maps.values())

    def add_output(
        self,
        placeholder: int,
        lines: Callable[[list[Records]], bytes],
        inherited: dict[str, Handle],
        timed: bool = False,
    ) -> None:
        """Open rings for a perf event array. With `timed`, each sample carries its time before its payload.

        Inherited events are in the array already. Putting a new one there may sleep while the kernel holds off
        every kprobe and tracepoint program on this CPU, so that other tasks' hits are skipped.
        """
        pages = self.plan.spec.ring_pages
        attr = perf.Attr(
            perf.TYPE_SOFTWARE,
            perf.SW_BPF_OUTPUT,
            sample_type=perf.SAMPLE_RAW | (perf.SAMPLE_TIME if timed else 0),
            flags=perf.WATERMARK | perf.USE_CLOCKID,
            wakeup=pages * mmap.PAGESIZE // 4,
            clock=time.CLOCK_MONOTONIC,
        )

        def role(cpu: int) -> str:
            """Each new event changes all roles, so that one which has left the array is never adopted."""
            return RING_ROLE + digest(self.journal["rings"], placeholder, cpu, attr)

        def opened(cpu: int, ring: PerfRing) -> None:
            self.journal.add("rings", 1)
            self.maps[placeholder].update(cpu.to_bytes(4, "little"), ring.event.fd.to_bytes(4, "little"))

        def consume(batches: list[Records]) -> None:
            count = sum(len(records.starts.get(perf.RECORD_SAMPLE, ())) for records in batches)
            self.journal.add("delivered", count)
            if count and self._bus.wanted:
                self._bus.publish(self.plan.spec.name, lines(batches), functools.partial(self.journal.add, "unwritten"))

        self.readers.append(RingReader(attr, pages, consume, opened, lambda cpu: inherited.pop(role(cpu), None)))
        self._ring_roles.append(role)
        self._undo.callback(self.readers[-1].close)

    def lend_rings(self, borrower: contextlib.ExitStack) -> dict[str, Handle]:
        """Copies of the rings' events, by role, since the loop may replace a ring at any time."""
        return {
            role(cpu): borrower.enter_context(Handle(os.dup(ring.event.fd)))
            for reader, role in zip(self.readers, self._ring_roles, strict=True)
            for cpu, ring in reader.rings.rings.items()
        }

    def start(self, loop: Loop) -> None:
        for reader in self.readers:
            reader.start(loop)

    def drain(self) -> None:
        for reader in self.readers:
            reader.drain()

    def event_books(self, lost: int) -> dict[str, int]:
        journal = self.journal
        return {
            "events_delivered": journal["delivered"],
            "events_lost": lost,
            "events_unwritten": journal["unwritten"],
        }

    def close(self) -> None:
        self._undo.close()
