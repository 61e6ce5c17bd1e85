"""Whatever is wrong inside an object fails its probe alone, with a cause and no traceback."""

import json
import os
import random

import pytest

from perfbpfd.base.errors import Reason
from tests.native.test_objects import LAYOUTS, USDT
from tests.support.daemon import cli
from tests.support.objects import object_from
from tests.support.workloads import run

WITH_SLOTS = """
struct record { __u64 n; char text[8]; };
struct inner { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u64); }
    counts SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 2); __type(key, __u32);
         __array(values, struct inner); } outer SEC(".maps") = {.values = {&counts}};
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(value, struct record); } out SEC(".maps");
SEC("uprobe") int BPF_KPROBE(second, long n)
{
    struct record record = {n, "abc"};
    void *inner = bpf_map_lookup_elem(&outer, &(__u32){0});
    if (inner)
        add_to(inner, &(__u32){0}, 1);
    return bpf_perf_event_output(ctx, &out, BPF_F_CURRENT_CPU, &record, n & 15);
}
struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 4); __type(key, __u32);
         __array(values, int(void *)); } next SEC(".maps") = {.values = {[3] = (void *)second}};
SEC("uprobe/TARGET:call") int first(void *ctx) { bpf_tail_call(ctx, &next, 3); return 0; }
"""
# Each object's source, and the options of its probe.
SAMPLES = [
    (LAYOUTS, "constants: {is_on: true, steps: [1, 2]}, metrics: {counts: {}, spreads: {value: total}, first: {}}"),
    (WITH_SLOTS, "metrics: {counts: {}}"),
    (USDT, ""),
]
