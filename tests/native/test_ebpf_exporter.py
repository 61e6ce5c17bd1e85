"""Files in ebpf_exporter's format, with objects on uprobes of our own program."""

import os
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from perfbpfd.host.facts import Facts
from tests.support.daemon import get, wait_for
from tests.support.objects import object_from
from tests.support.workloads import run

SOURCE = """
struct by_slot { __u8 parity; __u32 slot; };
MAP(calls_total, HASH, __u64, __u64, 64);
MAP(level, ARRAY, __u32, __u64, 1);
MAP(summed_total, PERCPU_HASH, __u32, __u64, 4);
MAP(by_cpu_total, PERCPU_ARRAY, __u32, __u64, 1);
MAP(latency_seconds, HASH, struct by_slot, __u64, 64);
MAP(sizes, ARRAY, __u32, __u64, 12);
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __uint(key_size, 4); __uint(value_size, 4); }
    records_total SEC(".maps");
const volatile __u64 kaddr_vfs_write;
MAP(symbols_total, HASH, __u64, __u64, 4);

SEC("uprobe/TARGET:call")
int BPF_KPROBE(on_call, __u64 n)
{
    __u32 zero = 0, parity = n & 1, slot = n, sum = 11;
    __u64 address = kaddr_vfs_write;
    struct by_slot key;
    __builtin_memset(&key, 0, sizeof(key));
    add_to(&calls_total, &n, 1);
    add_to(&level, &zero, -1);
    add_to(&summed_total, &parity, 1);
    add_to(&by_cpu_total, &zero, 1);
    key.parity = parity, key.slot = n;
    add_to(&latency_seconds, &key, 1);
    key.slot = 5;
    add_to(&latency_seconds, &key, 1000);
    add_to(&sizes, &slot, 1);
    add_to(&sizes, &sum, n);
    add_to(&symbols_total, &address, 1);
    return bpf_perf_event_output(ctx, &records_total, BPF_F_CURRENT_CPU, &parity, sizeof(parity));
}

SEC("uprobe/TARGET:no_such_function") int on_nothing(void *ctx) { return 0; }

SEC("uprobe//proc/self/exe:post_attach_mark")
int at_start(void *ctx)
{
    __u32 zero = 0;
    add_to(&level, &zero, 100);
    return 0;
}
"""
FILE = """
name: ignored
no_such_key: [ignored]
kaddrs: [vfs_write]
metrics:
  counters:
    - name: calls_total
      help: Calls
      labels:
        - name: n
          size: 2
          padding: 6
          decoders:
            - {name: uint}
            - {name: regexp, regexps: ["^[0-3]$"]}
            - {name: static_map, static_map: {0: "no", 1: 1.0, 2: no}}
    - {name: level, help: A level}
    - name: summed_total
      help: Summed
      labels: [&parity {name: parity, size: 4, decoders: [{name: uint}]}]
    - {name: by_cpu_total, help: By CPU, labels: [{name: cpu, size: 2, decoders: [{name: uint}]}]}
    - {name: records_total, help: Records, perf_event_array: true, flush_interval: 1h30m, labels: [*parity]}
    - {name: symbols_total, help: Symbols, labels: [{name: at, size: 8, decoders: [{name: ksym}]}]}
  histograms:
    - name: latency_seconds
      help: Latency
      bucket_type: exp2
      bucket_min: 1
      bucket_max: 4
      bucket_multiplier: 1e-05
      labels: [*parity, &slot {name: bucket, size: 4, decoders: [{name: uint}]}]
    - {name: sizes, help: Sizes, bucket_type: fixed, bucket_keys: [0, 2, 10], bucket_multiplier: 5e5, labels: [*slot]}
"""


@pytest.fixture
def write_pair(tmp_path, target):
    def write(name, source, file):
        object_from(tmp_path, name, source.replace("TARGET", str(target)))
        (tmp_path / f"{name}.yaml").write_text(file)
        return f"{name}: {{ebpf_exporter: {tmp_path}/{name}.yaml}}"

    return write


def test_the_series_are_those_of_that_exporter(start, write_pair, target):
    daemon = start(write_pair("theirs", SOURCE, FILE))
    run(target, "cpu", 0, "count", 5, "cpu", 1, "count", 2)
    metrics = daemon.scrape()
    assert metrics.by("ebpf_exporter_calls_total", "n") == {"no": 3, "1.0": 2, "unknown:3": 1}
    assert metrics.value("ebpf_exporter_level") == 100 - 7
    assert metrics.by("ebpf_exporter_summed_total", "parity") == {"0": 4, "1": 3}
    assert metrics.by("ebpf_exporter_records_total", "parity") == {"0": 4, "1": 3}
    assert list(metrics.by("ebpf_exporter_by_cpu_total", "cpu").items())[:2] == [("0", 5), ("1", 2)]
    assert metrics.by("ebpf_exporter_symbols_total", "at") == {"vfs_write": 7}
    # Slot 0 lies below bucket_min, and is dropped.
    buckets = {"2e-05": 0, "4e-05": 1, "8e-05": 1, "0.00016": 2, "+Inf": 2}
    assert metrics.by("ebpf_exporter_latency_seconds_bucket", "le", parity=0) == buckets
    assert metrics.by("ebpf_exporter_latency_seconds_sum", "parity") == {"0": 4000 * 1e-05, "1": 3000 * 1e-05}
    assert metrics.by("ebpf_exporter_sizes_bucket", "le") == {"0": 2, "1e+06": 3, "5e+06": 3, "+Inf": 3}
    assert metrics.value("ebpf_exporter_sizes_sum") == 11 * 500000
    assert metrics.by("ebpf_exporter_enabled_configs", "name") == {"theirs": 1}
    [(program, _)] = metrics.select("ebpf_exporter_ebpf_program_info", config="theirs", program="on_call")
    assert metrics.by("ebpf_exporter_ebpf_program_attached", "id") == {program["id"]: 1}
    assert "on_nothing is not attached" in daemon.log

    run(target, "one", 0)
    open_metrics = get(daemon.port, headers={"Accept": "application/openmetrics-text; version=1.0.0"}).body.decode()
    families = {family.name: family for family in text_string_to_metric_families(open_metrics)}
    assert [sample.value for sample in families["ebpf_exporter_level"].samples] == [100 - 8]


def test_totals_outlast_a_restart_and_idle_counts_of_records_go(
    new_engine, keeper, clock, configure, write_pair, target
):
    config = configure(write_pair("theirs", SOURCE, FILE))
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        run(target, "count", 3)
    run(target, "count", 2)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        run(target, "count", 1)
        totals = [engine.snapshot().value(f"ebpf_exporter_{name}") for name in ("summed_total", "level")]
        # No ring is open between two daemons.
        assert (totals, engine.snapshot().value("ebpf_exporter_records_total")) == ([6, 100 - 6], 4)
        wait_for(lambda: clock.jump(3000) or engine.snapshot().value("ebpf_exporter_records_total") == 0)
        assert engine.snapshot().value("ebpf_exporter_summed_total") == 6


CGROUPS_SOURCE = """
MAP(chosen, HASH, __u64, __u64, 2);
MAP(calls_total, HASH, __u64, __u64, 64);
SEC("uprobe/TARGET:call") int on_call(void *ctx)
{
    __u64 id = bpf_get_current_cgroup_id();
    if (bpf_map_lookup_elem(&chosen, &id))
        add_to(&calls_total, &id, 1);
    return 0;
}
"""
CGROUPS_FILE = """
cgroup_id_map: {name: chosen, regexps: ["^/sys/fs/cgroup/TOP/.*[.]service$"]}
metrics:
  counters:
    - {name: calls_total, help: Calls, labels: [{name: cgroup, size: 8, decoders: [{name: uint}, {name: cgroup}]}]}
"""


def test_the_map_of_cgroups_follows_them_and_names_outlast_them(new_engine, keeper, configure, write_pair, target):
    top = Path(Facts().cgroup_root, f"chosen{os.getpid()}.slice")
    config = configure(write_pair("theirs", CGROUPS_SOURCE, CGROUPS_FILE.replace("TOP", top.name)))

    def calls(engine, name):
        return engine.snapshot().value("ebpf_exporter_calls_total", cgroup=f"/sys/fs/cgroup/{top.name}/{name}")

    def call_in(name):
        return run(target, "join", top / name / "cgroup.procs", "count", 1)

    try:
        for name in ("early.service", "other.scope"):
            (top / name).mkdir(parents=True)
        with new_engine(store=keeper.store()) as engine:
            engine.apply(config)
            call_in("early.service"), call_in("other.scope")
            assert (calls(engine, "early.service"), calls(engine, "other.scope")) == (1, 0)
            # The map has room for two, so each must make way for the next.
            for name in ("a.service", "b.service", "c.service"):
                (top / name).mkdir()
                wait_for(lambda name=name: call_in(name) or calls(engine, name))
                (top / name).rmdir()
        with new_engine(store=keeper.store()) as engine:
            engine.apply(config)
            assert [calls(engine, f"{name}.service") for name in ("early", "a", "b", "c")] == [1, 1, 1, 1]
    finally:
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)


def test_spans_and_files_that_do_not_fit_their_object_fail_alone(start, write_pair, target):
    def counter(name, size=8, decoder="uint"):
        labels = f"[{{name: n, size: {size}, decoders: [{{name: {decoder}}}]}}]"
        return f"metrics: {{counters: [{{name: {name}, help: x, labels: {labels}}}]}}"

    daemon = start(
        "\n".join(
            write_pair(name, SOURCE, file)
            for name, file in {
                "spans": "tracing: {spans: [{name: request, ringbuf: records}]}",
                "no_map": counter("call_total"),
                "wrong_size": counter("summed_total"),
                "no_symbol": counter("symbols_total") + "\nkaddrs: [no_such_symbol]",
                "undecodable": counter("calls_total", decoder="errno"),
            }.items()
        )
    )
    run(target, "count", 1)
    metrics = daemon.scrape()
    assert [name for name, up in metrics.by("probe_up", "probe").items() if up] == ["undecodable"]
    for cause in ("asks for spans (request)", "did you mean calls_total", "take 8 bytes, and its key has 4"):
        assert cause in daemon.log
    assert 'no_symbol.yaml:2: probe "no_symbol": kaddrs: this kernel has no symbol no_such_symbol' in daemon.log
    assert metrics.value("ebpf_exporter_calls_total") is None
    assert metrics.value("ebpf_exporter_decoder_errors_total", config="undecodable") > 0
