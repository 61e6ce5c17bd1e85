"""Reading the tables of a user's own program: counters that wrap around, and large arrays that are mostly unused."""

import time

import pytest

from perfbpfd.probes.config.load import load_text
from tests.support.objects import object_from
from tests.support.workloads import run

WIDTHS = {"u8": 8, "s8": 8, "u16": 16, "s16": 16, "u32": 32, "s32": 32, "u64": 64}
# call(N) adds N sixteenths of its range to each counter. nap(N) sets each to N.
COUNTERS = """
#define COUNTER(T) MAP(T##_array, ARRAY, __u32, __##T, 1); MAP(T##_cpus, PERCPU_HASH, __u32, __##T, 1);
#define CHANGE_IN(map, T, how) { \\
    __##T nothing = 0, *value; \\
    bpf_map_update_elem(&map, &zero, &nothing, BPF_NOEXIST); \\
    if ((value = bpf_map_lookup_elem(&map, &zero))) *value how; }
#define GROW(T) CHANGE_IN(T##_array, T, += n << (8 * sizeof(__##T) - 4)) \\
    CHANGE_IN(T##_cpus, T, += n << (8 * sizeof(__##T) - 4))
#define SET(T) CHANGE_IN(T##_array, T, = n) CHANGE_IN(T##_cpus, T, = n)
#define EACH(DO) DO(u8) DO(s8) DO(u16) DO(s16) DO(u32) DO(s32) DO(u64)
EACH(COUNTER)
SEC("uprobe/TARGET:call") int BPF_KPROBE(grow, __u64 n) { __u32 zero = 0; EACH(GROW) return 0; }
SEC("uprobe/TARGET:nap") int BPF_KPROBE(set, __u64 n) { __u32 zero = 0; EACH(SET) return 0; }
"""
SPARSE = """
MAP(calls, ARRAY, __u32, __u64, 1 << 18);
SEC("uprobe/TARGET:call") int BPF_KPROBE(on_call, __u32 n) { __u32 key = n; add_to(&calls, &key, 256); return 0; }
"""
MIRROR = "metrics: {counters: [{name: calls, help: Calls, labels: [{name: key, size: 4, decoders: [{name: uint}]}]}]}"


@pytest.fixture
def apply(engine, configure, tmp_path, target):
    def with_object(source, probe):
        object_from(tmp_path, "own", source.replace("TARGET", str(target)))
        engine.apply(load_text(configure(f"own: {probe}".replace("own.", f"{tmp_path}/own."))))

    return with_object


def test_counters_of_each_width_wrap_without_loss_and_a_reset_is_no_wrap(apply, scrape, target):
    tables = {f"{type_}_{kind}": bits for type_, bits in WIDTHS.items() for kind in ("array", "cpus")}
    wanted = {name: {} for name in tables}
    apply(COUNTERS, f"{{program: {{file: own.bpf.o, metrics: {wanted}}}}}")

    def assert_totals(sixteenths, ones):
        metrics = scrape()
        expected = {name: (sixteenths << bits - 4) + ones for name, bits in tables.items()}
        assert {name: metrics.value(f"own_{name}_total") for name in tables} == expected

    # The sums pass the sign bit, land on exactly 0, and wrap twice more.
    total = 0
    for cpu, sixteenths in [(0, 7), (0, 7), (0, 2), (1, 5), (1, 7), (1, 7), (0, 7), (0, 6), (0, 6)]:
        run(target, "cpu", cpu, "one", sixteenths)
        total += sixteenths
        assert_totals(total, 0)
    run(target, "cpu", 0, "nap", 5)
    assert_totals(total, 5)


@pytest.mark.parametrize(
    ("probe", "family"),
    [
        ("{program: {file: own.bpf.o, metrics: {calls: {}}}}", "own_calls_total"),
        ("{program: {file: own.bpf.o, metrics: {calls: {type: gauge}}}}", "own_calls"),
        ("{ebpf_exporter: own.yaml}", "ebpf_exporter_calls"),
    ],
)
def test_a_large_array_costs_by_the_entries_in_use(apply, engine, scrape, target, tmp_path, probe, family):
    (tmp_path / "own.yaml").write_text(MIRROR)
    apply(SPARSE, probe)
    keys = [0, 1, 2729, 2730, (1 << 18) - 1]
    run(target, *(word for key in keys for word in ("one", key)))
    assert scrape().by(family, "key") == dict.fromkeys(map(str, keys), 256)
    before = time.process_time()
    engine.snapshot()
    assert time.process_time() - before < 0.15
