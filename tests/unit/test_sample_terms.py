"""The terms of hardware samples, against the kernel's own header and types. No hardware has run them."""

import re
import subprocess

import pytest

from perfbpfd.host.facts import Facts
from perfbpfd.kernel import perf
from perfbpfd.probes.sources.sample_terms import SAMPLE_TERMS
from tests.support.recorded import plan_of

MEMBERS = {
    "perf_mem_data_src": {
        "mem_op": ["mem_op"],
        "mem_lvl": ["mem_lvl_num"],
        "mem_snoop": ["mem_snoop", "mem_snoopx"],
        "mem_remote": ["mem_remote"],
        "mem_lock": ["mem_lock"],
        "mem_dtlb": ["mem_dtlb"],
        "mem_blk": ["mem_blk"],
        "mem_hops": ["mem_hops"],
    },
    "perf_sample_weight": {"weight1": ["var1_dw"], "ins_lat": ["var2_w"], "retire_lat": ["var3_w"]},
}
# How the header begins the names of each term's constants, and the names that it spells otherwise.
PREFIXES = {"mem_lvl": "LVLNUM", "mem_dtlb": "TLB"}
SPELLINGS = {
    "l1_hit": "TLB_L1 TLB_HIT", "l1_miss": "TLB_L1 TLB_MISS", "l2_hit": "TLB_L2 TLB_HIT", "l2_miss": "TLB_L2 TLB_MISS",
    "any_hit": "TLB_HIT", "any_miss": "TLB_MISS", "walk": "TLB_WK", "fault": "TLB_OS", "by_data": "BLK_DATA",
    "by_addr": "BLK_ADDR", "hops0": "HOPS_0", "hops1": "HOPS_1", "hops2": "HOPS_2", "hops3": "HOPS_3",
    "fwd": "SNOOPX_FWD", "peer": "SNOOPX_PEER",
}  # fmt: skip


@pytest.mark.parametrize("union", MEMBERS)
def test_each_term_has_the_bits_of_the_kernels_member(union):
    theirs = Facts().btf().named(f"union {union}")
    for term, names in MEMBERS[union].items():
        members = map(theirs.member, names)
        assert SAMPLE_TERMS[term].bits == tuple((each.bit_offset, each.bits or 8 * each.type.size) for each in members)


def test_each_constant_has_the_value_of_the_kernels_header():
    macros = subprocess.check_output(["gcc", "-E", "-dM", "-include", "linux/perf_event.h", "-"], input="", text=True)
    header = {name: int(number, 0) for name, number in re.findall(r"#define PERF_MEM_(\w+) (0x\w+|\d+)\b", macros)}
    compared = 0
    for term in MEMBERS["perf_mem_data_src"]:
        prefix = PREFIXES.get(term, term.removeprefix("mem_").upper())
        for name, number in SAMPLE_TERMS[term].constants:
            parts = SPELLINGS.get(name, f"{prefix}_{name.upper()}").split()
            assert number == sum(header[part] << (5 if "SNOOPX" in part else 0) for part in parts), (term, name)
            compared += 1
    assert compared == 43


def test_an_event_asks_for_the_fields_that_the_probe_uses():
    event = {"event": "r1cd", "period": 2000, "precise": 2, "config1": 30}
    plan = plan_of(perf_event=event, filter="mem_op == load", labels=["mem_lvl", "data_pgsz"], sum="ins_lat")
    attr = plan.groups[0].hooks[0].point.open_event.args[0]
    fields = perf.SAMPLE_DATA_SRC | perf.SAMPLE_DATA_PAGE_SIZE | perf.SAMPLE_ADDR | perf.SAMPLE_WEIGHT_STRUCT
    assert (attr.type, attr.config, attr.config1, attr.period, attr.sample_type) == (4, 0x1CD, 30, 2000, fields)
    assert attr.flags == perf.DISABLED | 2 * perf.PRECISE_IP
