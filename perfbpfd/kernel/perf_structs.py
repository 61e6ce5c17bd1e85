"""The structs of perf_event_open(2), from <linux/perf_event.h>: its argument, and the records in a ring."""

from __future__ import annotations

import ctypes

from perfbpfd.kernel.structs import KernelStruct, s32, u8, u16, u32, u64

# The values of `KsymbolRecord.ksym_type` and `KsymbolRecord.flags`.
RECORD_KSYMBOL_TYPE_BPF = 1
RECORD_KSYMBOL_FLAGS_UNREGISTER = 1 << 0
# The values of `BpfEventRecord.type`.
BPF_EVENT_PROG_LOAD = 1
BPF_EVENT_PROG_UNLOAD = 2


class PerfEventAttr(KernelStruct):
    """The description of an event. `flags` is the word that holds the kernel's bit fields, from `disabled` on."""

    c_name = "struct perf_event_attr"
    is_extensible = True
    _fields_ = (
        ("type", u32),
        ("size", u32),
        ("config", u64),
        ("sample_period", u64),
        ("sample_type", u64),
        ("read_format", u64),
        ("flags", u64),
        ("wakeup_events", u32),
        ("bp_type", u32),
        ("config1", u64),
        ("config2", u64),
        ("branch_sample_type", u64),
        ("sample_regs_user", u64),
        ("sample_stack_user", u32),
        ("clockid", s32),
    )


class RecordHeader(KernelStruct):
    """The start of every record. `size` is that of the whole record."""

    c_name = "struct perf_event_header"
    _fields_ = (
        ("type", u32),
        ("misc", u16),
        ("size", u16),
    )


class KsymbolRecord(KernelStruct):
    """PERF_RECORD_KSYMBOL: a symbol was added to the kernel, or removed. The symbol's name follows."""

    c_name = "struct perf_ksymbol_event.event_id"
    _fields_ = (
        ("header", RecordHeader),
        ("addr", u64),
        ("len", u32),
        ("ksym_type", u16),
        ("flags", u16),
    )


class BpfEventRecord(KernelStruct):
    """PERF_RECORD_BPF_EVENT: a BPF program was loaded or unloaded."""

    c_name = "struct perf_bpf_event.event_id"
    _fields_ = (
        ("header", RecordHeader),
        ("type", u16),
        ("flags", u16),
        ("id", u32),
        ("tag", u8 * 8),
    )


class SampleId(ctypes.Structure):
    """The end of each record of an event with SAMPLE_ID_ALL, SAMPLE_TID and SAMPLE_TIME.

    The kernel declares no such struct: it writes the fields that the event's `sample_type` asks for.
    """

    _fields_ = (
        ("pid", u32),
        ("tid", u32),
        ("time", u64),
    )
