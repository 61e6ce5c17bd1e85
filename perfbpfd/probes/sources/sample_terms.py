"""The terms of perf's sample filter that the kernel puts into a sample only if it is asked to."""

from __future__ import annotations

from collections.abc import Mapping

from perfbpfd.base.frozen import frozen
from perfbpfd.kernel import perf
from perfbpfd.probes.decoders.plain import Named, Number
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, offset_of
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Literal, Load, Operation, Operator
from perfbpfd.probes.language.types import UINT64, Int
from perfbpfd.probes.language.values import Value


@frozen
class SampleTerm:
    """A part of one field of struct perf_sample_data."""

    # The bit of enum perf_event_sample_format that asks for the field.
    sample_type: int
    field: str
    # The runs of bits that make up the value, from its lowest on: where each begins in the field, and its length.
    bits: tuple[tuple[int, int], ...] = ((0, 64),)
    # perf's names for its values.
    constants: tuple[tuple[str, int], ...] = ()

    def from_field(self, field: nodes.Word) -> Value:
        """The term's value, given the whole field."""
        value: nodes.Word = Literal(0)
        width = 0
        for first, count in self.bits:
            run = nodes.masked(nodes.shift_right(Bound(), first), (1 << count) - 1)
            value, width = Operation(Operator.OR, value, nodes.shift_left(run, width)), width + count
        type_ = UINT64 if width == 64 else Int(4, False, f"a sample's {self.field}")
        printer = Named(self.constants) if self.constants else Number(signed=False)
        return Value(type_, nodes.Let(field, value), None if self.field.endswith("addr") else printer)

    def read(self, types: Types) -> Value:
        """The context that the kernel really passes points to the sample. A field that it has not filled fails."""
        context = nodes.Builtin(nodes.Fact.CONTEXT_ADDRESS)
        sample = Load(nodes.plus(context, offset_of(types, "bpf_perf_event_data_kern", "data")), WORD)
        flags, field = (
            Load(nodes.plus(Bound(), offset_of(types, "perf_sample_data", name)), WORD)
            for name in ("sample_flags", self.field)
        )
        is_missing = nodes.equals(nodes.masked(flags, self.sample_type), 0)
        return self.from_field(nodes.Let(sample, nodes.FailUnlessZero(is_missing, field)))


def _source(*bits: tuple[int, int], **constants: int) -> SampleTerm:
    """A part of union perf_mem_data_src."""
    return SampleTerm(perf.SAMPLE_DATA_SRC, "data_src", bits, tuple(constants.items()))


_SECOND_WEIGHT = SampleTerm(perf.SAMPLE_WEIGHT_STRUCT, "weight", ((32, 16),))
_THIRD_WEIGHT = SampleTerm(perf.SAMPLE_WEIGHT_STRUCT, "weight", ((48, 16),))
_LEVEL = _source((33, 4), l1=1, l2=2, l3=3, l4=4, cxl=9, io=10, any_cache=11, lfb=12, ram=13, pmem=14, na=15)
ADDRESS = SampleTerm(perf.SAMPLE_ADDR, "addr")
SAMPLE_TERMS: Mapping[str, SampleTerm] = {
    "phys_addr": SampleTerm(perf.SAMPLE_PHYS_ADDR, "phys_addr"),
    "data_pgsz": SampleTerm(perf.SAMPLE_DATA_PAGE_SIZE, "data_page_size"),
    "code_pgsz": SampleTerm(perf.SAMPLE_CODE_PAGE_SIZE, "code_page_size"),
    "txn": SampleTerm(perf.SAMPLE_TRANSACTION, "txn"),
    "weight": SampleTerm(perf.SAMPLE_WEIGHT, "weight"),
    "weight1": SampleTerm(perf.SAMPLE_WEIGHT_STRUCT, "weight", ((0, 32),)),
    "weight2": _SECOND_WEIGHT,
    "ins_lat": _SECOND_WEIGHT,
    "weight3": _THIRD_WEIGHT,
    "p_stage_cyc": _THIRD_WEIGHT,
    "retire_lat": _THIRD_WEIGHT,
    "mem_op": _source((0, 5), na=1, load=2, store=4, pfetch=8, exec=16),
    "mem_lvl": _LEVEL,
    "mem_lvlnum": _LEVEL,
    # The two extended bits go above the five others. perf's own filter takes fwd for na, and peer for none.
    "mem_snoop": _source((19, 5), (38, 2), na=1, none=2, hit=4, miss=8, hitm=16, fwd=32, peer=64),
    "mem_remote": _source((37, 1), remote=1),
    "mem_lock": _source((24, 2), na=1, locked=2),
    "mem_dtlb": _source(
        (26, 7), na=1, l1_hit=0x0A, l1_miss=0x0C, l2_hit=0x12, l2_miss=0x14, any_hit=2, any_miss=4, walk=0x20,
        os=0x40, fault=0x40,
    ),
    "mem_blk": _source((40, 3), na=1, by_data=2, by_addr=4),
    "mem_hops": _source((43, 3), hops0=1, hops1=2, hops2=3, hops3=4),
}  # fmt: skip
