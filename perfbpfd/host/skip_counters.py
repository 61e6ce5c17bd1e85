"""Where the kernel counts the hits that it skips.

It counts for each program on each CPU, and for each kprobe. No system call gives a program those numbers, nor the
daemon a kprobe's, so they are found in the kernel's memory: from a descriptor, along the pointers that BTF describes.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.kernel import bpf, memory
from perfbpfd.kernel.program_info import program_info
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.language.access import offset_of
from perfbpfd.probes.language.layout import WORD

_DESCRIPTOR_FIELDS = ("task_struct.files", "files_struct.fdt", "fdtable.fd", "file.private_data")
_PROGRAM_FIELDS = ("bpf_prog.stats", "bpf_prog_stats.misses", "bpf_array.pptrs")
_KPROBE_FIELDS = (
    "perf_event.attr", "perf_event.tp_event", "trace_probe_event.call", "trace_probe_event.probes",
    "trace_probe.list", "trace_kprobe.tp", "trace_kprobe.rp", "kretprobe.kp", "kretprobe.nmissed", "kprobe.nmissed",
)  # fmt: skip
_ADDRESS_SPACE = 1 << 64


def _offsets(facts: Facts, fields: tuple[str, ...]) -> dict[str, int] | None:
    """The offset of each `struct.field`, or None if this kernel lacks one or has no BTF."""
    types = KernelTypes(facts)
    try:
        return {field: offset_of(types, *field.split(".")) for field in (*_DESCRIPTOR_FIELDS, *fields)}
    except ProbeError as error:
        if error.reason is not Reason.MISMATCH:
            raise
        return None


def can_find_for_programs(facts: Facts) -> bool:
    btf = facts.btf()
    return bool(btf and btf.find("bpf_map_lookup_percpu_elem", FUNC) and _offsets(facts, _PROGRAM_FIELDS))


def can_find_for_kprobes(facts: Facts) -> bool:
    return _offsets(facts, _KPROBE_FIELDS) is not None


class KprobeCounters(NamedTuple):
    """The addresses of a kprobe's two counters, which the kernel keeps apart from those of its program."""

    # 64 bits: the hits that came while another kprobe was being handled on that CPU.
    nested: int
    # 32 bits: the calls for which a kretprobe had no room.
    lost_returns: int


@frozen
class _Host:
    """What the finder keeps of the facts, none of which changes before the next boot."""

    offsets: dict[str, int]
    cpu_count: int
    # The number of the kprobe PMU, if kprobes' counters can be found.
    kprobe_type: int | None


class SkipCounterFinder:
    """Finds the counters behind this process's descriptors. The worker calls it; any thread may use `memory`."""

    def __init__(self) -> None:
        self._host: _Host | None = None
        self._memory: memory.KernelMemory | None = None

    def learn(self, facts: Facts) -> None:
        """Take what is needed from the facts. Until then, it finds no kprobe's counters."""
        if self._host is None:
            of_kprobes, pmu = _offsets(facts, _KPROBE_FIELDS), facts.read("sys/bus/event_source/devices/kprobe/type")
            offsets = {**(_offsets(facts, _PROGRAM_FIELDS) or {}), **(of_kprobes or {})}
            self._host = _Host(offsets, facts.cpu_count, int(pmu) if pmu and of_kprobes else None)

    @property
    def memory(self) -> memory.KernelMemory:
        self._memory = self._memory or memory.KernelMemory()
        return self._memory

    def _offset(self, field: str) -> int:
        assert self._host
        return self._host.offsets[field]

    def _pointer(self, struct: int, field: str) -> int:
        return self.memory.u64(struct + self._offset(field))

    @functools.cached_property
    def _open_files(self) -> int:
        return self._pointer(memory.current_task(), "task_struct.files")

    def _object_behind(self, handle: Handle) -> int:
        """The address of the program, map or perf event that a descriptor stands for."""
        while True:
            table = self._pointer(self._open_files, "files_struct.fdt")
            file = self.memory.u64(self._pointer(table, "fdtable.fd") + WORD * handle.fd)
            # Another thread may have made the table grow, which moves it.
            if table == self._pointer(self._open_files, "files_struct.fdt"):
                return self._pointer(file, "file.private_data")

    @functools.cached_property
    def _cpu_offsets(self) -> list[int]:
        """What each CPU adds to a per-CPU pointer. A per-CPU array shows that, even where kallsyms is hidden."""
        assert self._host
        cpus = self._host.cpu_count
        with bpf.Map.create(bpf.MapSpec("pb_cpus", bpf.MAP_PERCPU_ARRAY, 4, WORD, 1), cpus).handle as array:
            pointer = self._pointer(self._object_behind(array), "bpf_array.pptrs")
            return [address - pointer for address in memory.value_addresses(array, cpus)]

    def of_program(self, program: Handle) -> list[int]:
        """The address of a program's counter on each CPU."""
        misses = self._pointer(self._object_behind(program), "bpf_prog.stats") + self._offset("bpf_prog_stats.misses")
        return [(misses + offset) % _ADDRESS_SPACE for offset in self._cpu_offsets]

    def of_kprobe(self, program: Handle, event: Handle) -> KprobeCounters | None:
        """The counters of the kprobe by which `event` attaches a program. None for any other kind of hook."""
        if not (self._host and self._host.kprobe_type) or program_info(program).type != "kprobe":
            return None
        offset, perf_event = self._offset, self._object_behind(event)
        # The type is the first field of the attributes. A uprobe has another.
        if self.memory.u32(perf_event + offset("perf_event.attr")) != self._host.kprobe_type:
            return None
        probe_event = self._pointer(perf_event, "perf_event.tp_event") - offset("trace_probe_event.call")
        only_probe = self._pointer(probe_event, "trace_probe_event.probes") - offset("trace_probe.list")
        kretprobe = only_probe - offset("trace_kprobe.tp") + offset("trace_kprobe.rp")
        nested = kretprobe + offset("kretprobe.kp") + offset("kprobe.nmissed")
        return KprobeCounters(nested, kretprobe + offset("kretprobe.nmissed"))

    def close(self) -> None:
        if self._memory:
            self._memory.close()
