"""Compiled objects, on uprobes of our own program."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.daemon import cli
from tests.support.objects import object_from
from tests.support.workloads import build, paused, run

COUNTER = """
__u64 calls;
SEC("uprobe/TARGET:call") int on_call(void *ctx) { ADD(calls, 1); return 0; }
"""
LAYOUTS = """
struct task_struct { int tgid; } __attribute__((preserve_access_index));
enum parity { PARITY_EVEN, PARITY_ODD };
struct key { enum parity parity; __u8 low:3; __s8 minus:5; struct { __u16 port; } __attribute__((packed)) peer; };
struct spread { __u32 slots[4]; __u64 total; };
struct __attribute__((packed)) note { __u8 id; unsigned __int128 wide; __s16 error; enum parity parity; int pid; };

const volatile long least = -1;
const volatile enum parity wanted = PARITY_EVEN;
const volatile bool is_on;
const volatile char greeting[4];
const volatile __u16 steps[3];
__u64 first = 40, stepped, of_each[3];
const struct note *unused;
MAP(counts, HASH, struct key, __u64, 64);
MAP(spreads, PERCPU_ARRAY, __u32, struct spread, 2);
MAP(linear, ARRAY, __u32, __u64, 10);
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); } notes SEC(".maps");

__noinline int floor_log2(long n) { return n > 7 ? 3 : n > 3 ? 2 : n > 1; }

SEC("uprobe/TARGET:call")
int BPF_KPROBE(on_call, long n)
{
    __u32 index = n & 1, slot = n, sum_slot = 9;
    struct key key;
    if (n < least || !is_on)
        return 0;
    __builtin_memset(&key, 0, sizeof(key));
    key.parity = n & 1, key.low = 5, key.minus = -3, key.peer.port = 443;
    add_to(&counts, &key, 1);
    struct spread *spread = bpf_map_lookup_elem(&spreads, &index);
    if (spread)
        spread->slots[floor_log2(n) & 3]++, spread->total += n;
    add_to(&linear, &slot, 1);
    add_to(&linear, &sum_slot, n);
    ADD(first, 1), ADD(stepped, steps[1] + greeting[1]), ADD(of_each[n > 4], 1);
    struct task_struct *task = (void *)bpf_get_current_task();
    struct note note = {n, (unsigned __int128)1 << 120 | 2, -n, n & 1, BPF_CORE_READ(task, tgid)};
    if (key.parity == wanted)
        bpf_ringbuf_output(&notes, &note, sizeof(note), 0);
    return 0;
}
"""
LAYOUTS_PROBE = """
own:
  program:
    file: own.bpf.o
    constants: {least: 2, wanted: PARITY_ODD, is_on: true, greeting: hi, steps: [1, 1000]}
    metrics:
      counts: {}
      spread: {map: spreads, type: histogram, value: slots, sum: total, buckets: floor_log2, slots: 2}
      linear: {type: histogram, buckets: linear, slots: 4, sum: {slot: 9}}
      halves: {map: of_each, type: histogram, buckets: linear, slots: 1, sum: first}
      first: {type: gauge}
      stepped: {}
"""


@pytest.fixture
def make(tmp_path, target):
    return lambda name, text, *options: object_from(tmp_path, name, text.replace("TARGET", str(target)), *options)


def test_layouts_constants_histograms_and_a_ring_buffer(start, make, target):
    make("own", LAYOUTS)
    daemon = start(LAYOUTS_PROBE, env={"PERFBPFD_BCC_PYTHON": "/no/compiler"})
    pid = int(run(target, "pid", "count", 7))
    metrics = daemon.scrape()
    assert metrics.by("own_counts_total", "parity", low=5, minus=-3, peer_port=443) == {"EVEN": 3, "ODD": 2}
    assert metrics.by("own_spread_bucket", "le", key=0) == {"1.0": 0, "3.0": 1, "+Inf": 3}
    assert metrics.by("own_spread_sum", "key") == {"0": 12, "1": 8}
    assert metrics.by("own_linear_bucket", "le") == {"0.0": 0, "1.0": 0, "2.0": 1, "3.0": 2, "+Inf": 5}
    assert metrics.value("own_linear_sum") == 20
    assert (metrics.by("own_halves_bucket", "le"), metrics.value("own_halves_sum")) == ({"0.0": 3, "+Inf": 5}, 45)
    assert (metrics.value("own_first"), metrics.value("own_stepped_total")) == (45, 5 * (1000 + ord("i")))
    expected = {"output": "notes", "wide": "02" + "00" * 14 + "01", "parity": "ODD", "pid": pid}
    assert [(each["id"], each["error"]) for each in daemon.events("own", 2) if expected.items() <= each.items()] == [
        (3, -3),
        (5, -5),
    ]
    # Only the program knows of a record that did not fit, so 0 would be a guess.
    assert metrics.value("probe_events_lost_total") is None


def test_nothing_is_lost_over_restarts_under_load(new_engine, keeper, configure, make, target, tmp_path):
    path = make(
        "own",
        """
        struct number { long n; };
        struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 22); __type(value, struct number); }
            numbers SEC(".maps");
        __u64 calls;
        SEC("uprobe/TARGET:call") int BPF_KPROBE(on_call, long n)
        { ADD(calls, 1); return bpf_ringbuf_output(&numbers, &n, sizeof(n), 0); }
        """,
    )
    log = tmp_path / "events"
    config = configure(f"own: {{program: {{file: {path}, metrics: {{calls: {{}}}}}}}}").replace("stdout", str(log))
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
    with paused(target, "numbered", 100) as load:
        for _ in range(2):
            with new_engine(store=keeper.store()) as engine:
                engine.apply(config)
                engine.apply(f"{config}\n  other: {{uprobe: {target}:narrow}}")
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        assert engine.snapshot().value("perfbpfd_own_calls_total") == int(load.output) > 0
    assert [json.loads(line)["n"] for line in log.read_text().splitlines()] == list(range(int(load.output)))


def test_a_reload_follows_the_object_its_constants_and_its_binary(start, configure, make, target):
    source = "const volatile int step = 1;" + COUNTER.replace("calls, 1", "calls, step * FACTOR")
    probe = "own: {program: {file: own.bpf.o, constants: {step: STEP}, metrics: {calls: {}}}}"
    built = make("own", source, "-DFACTOR=1")
    daemon = start(probe.replace("STEP", "2"))

    def after_three_calls():
        run(target, "count", 3)
        return daemon.scrape().value("own_calls_total")

    assert (after_three_calls(), daemon.cli("reload").returncode, after_three_calls()) == (6, 0, 12)
    assert daemon.reload(configure(probe.replace("STEP", "5"))).returncode == 0
    assert after_three_calls() == 15
    built.write_bytes(built.read_bytes()[:1000])
    assert "is cut short" in daemon.cli("reload").stderr
    assert after_three_calls() == 30
    make("own", source, "-DFACTOR=100")
    assert (daemon.cli("reload").returncode, after_three_calls()) == (0, 1500)

    Path(target).rename(f"{target}.old")
    daemon.wait(lambda metrics: metrics.state("own") == ("waiting", "binary"))
    Path(f"{target}.old").rename(target)
    daemon.wait(lambda metrics: metrics.value("probe_up", probe="own"))
    assert after_three_calls() == 3000


def test_attach_overrides_sections_and_traffic_is_left_alone(start, make, target):
    make(
        "own",
        """
        __u64 moved, off, bare, returns;
        SEC("kprobe/vfs_write") int on_moved(void *ctx) { ADD(moved, 1); return 0; }
        SEC("uprobe/TARGET:call") int on_off(void *ctx) { ADD(off, 1); return 0; }
        SEC("uprobe") int on_bare(void *ctx) { ADD(bare, 1); return 0; }
        SEC("uretprobe/TARGET:call") int BPF_KRETPROBE(on_return, long result) { ADD(returns, result); return 0; }
        SEC("xdp/lo") int on_packet(void *ctx) { return XDP_PASS; }
        SEC("lsm/file_open") int on_open(void *ctx) { return 0; }
        """,
    )
    daemon = start("""
        own:
          program:
            file: own.bpf.o
            attach: {on_moved: [{uprobe: "TARGET:call"}, {uprobe: "TARGET:narrow"}], on_off: []}
            metrics: {moved: {}, "off": {}, bare: {}, returns: {}}
    """)
    run(target, "count", 5, "narrow", 1)
    metrics = daemon.scrape()
    assert [metrics.value(f"own_{name}_total") for name in ("moved", "off", "bare", "returns")] == [6, 0, 0, 10]
    assert re.findall(r"(\w+) is not attached", daemon.cli("status").stdout) == ["on_bare", "on_packet", "on_open"]
    # The ring of each CPU through which it hears of processes has two more.
    events = [each for each in daemon.descriptors() if "perf_event" in each or "link" in each]
    assert len(events) == 3 + 2 * os.cpu_count()


def test_tail_calls_maps_of_maps_and_storage(start, make, target):
    make(
        "own",
        """
        struct own { __u64 hits; };
        struct inner { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32);
                       __type(value, __u64); } even SEC(".maps"), odd SEC(".maps");
        struct { __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 2); __type(key, __u32);
                 __array(values, struct inner); } outer SEC(".maps") = {.values = {&even, &odd}};
        struct { __uint(type, BPF_MAP_TYPE_TASK_STORAGE); __uint(map_flags, BPF_F_NO_PREALLOC); __type(key, int);
                 __type(value, struct own); } of_task SEC(".maps");
        __u64 most;

        SEC("uprobe") int BPF_KPROBE(second, long n)
        {
            __u32 parity = n & 1, zero = 0;
            void *inner = bpf_map_lookup_elem(&outer, &parity);
            if (inner)
                add_to(inner, &zero, 1);
            struct own *own = bpf_task_storage_get(&of_task, bpf_get_current_task_btf(), 0, 1);
            if (own)
                most = ++own->hits;
            return 0;
        }
        struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 4); __type(key, __u32);
                 __array(values, int(void *)); } next SEC(".maps") = {.values = {[3] = (void *)second}};
        SEC("uprobe/TARGET:call") int first(void *ctx) { bpf_tail_call(ctx, &next, 3); return 0; }
        """,
    )
    daemon = start("own: {program: {file: own.bpf.o, metrics: {even: {}, odd: {}, most: {type: gauge}}}}")
    run(target, "count", 5)
    run(target, "count", 2)
    metrics = daemon.scrape()
    assert [metrics.value(name) for name in ("own_even_total", "own_odd_total", "own_most")] == [4, 3, 2]
    assert "is not attached" not in daemon.log


USDT = """
#include <bpf/usdt.bpf.h>
struct key { long first, last, count; char text[8]; };
MAP(seen, HASH, struct key, __u64, 16);
SEC("usdt/TARGET:target:note")
int BPF_USDT(on_note, long n, const char *text, long constant, long global)
{
    struct key key = {n, constant + global, bpf_usdt_arg_cnt(ctx)};
    bpf_probe_read_user_str(key.text, sizeof(key.text), text);
    add_to(&seen, &key, 1);
    return 0;
}
"""


def test_usdt_arguments_are_read_and_outlast_a_restart(new_engine, keeper, configure, make, target):
    config = configure(f"own: {{program: {{file: {make('own', USDT)}, metrics: {{seen: {{}}}}}}}}")
    for restarts in range(2):
        with new_engine(store=keeper.store()) as engine:
            engine.apply(config)
            seen = engine.snapshot().value("perfbpfd_own_seen_total", first=-5, last=42 - 77, count=4, text="noted")
            assert seen == restarts
        run(target, "note", -5)


def test_what_is_wrong_with_an_object_fails_its_probe_alone(start, make, target, tmp_path):
    good = make("good", COUNTER).read_bytes()
    (tmp_path / "text.bpf.o").write_text("int main;")
    (tmp_path / "empty.bpf.o").touch()
    (tmp_path / "short.bpf.o").write_bytes(good[:-100])
    (tmp_path / "host.bpf.o").write_bytes(Path(target).read_bytes())
    (tmp_path / "damaged.bpf.o").write_bytes(good.replace(b"\x9f\xeb\x01\x00\x18", b"\x9f\xeb\x01\x00\xff"))
    make("big_endian", COUNTER, "-target", "bpfeb")
    make("no_btf", COUNTER, "-g0")
    other = "user_pt_regs { long regs[31]; }" if os.uname().machine == "x86_64" else "regs { long orig_ax; }"
    make("registers", f"struct {other} *unused;" + COUNTER.replace("on_call(void", "on_call(char"))
    make(
        "unrelocated",
        "struct task_struct { int no_such_field; } __attribute__((preserve_access_index));\n"
        "static __noinline int field_of(struct task_struct *task)\n"
        "{ return task->no_such_field; }\n"
        'SEC("uprobe/TARGET:call") int f(void *ctx) { return field_of(bpf_get_current_task_btf()); }\n',
    )
    make(
        "unsafe",
        "MAP(table, HASH, int, int, 1);\n"
        'SEC("uprobe/TARGET:call") int f(void *ctx) { int key = 0, *value = bpf_map_lookup_elem(&table, &key);\n'
        "    *value += 1;\n"
        "    return 0; }\n",
    )
    header = Path("/usr/include/bpf/usdt.bpf.h").read_text().replace("\tshort reg_off;", "long more; short reg_off;")
    (tmp_path / "bpf").mkdir()
    (tmp_path / "bpf/usdt.bpf.h").write_text(header)
    make("other_usdt", USDT, f"-I{tmp_path}")
    make("constants", "const volatile __u8 small = 1; const int folded = 2; int changing = 3;" + COUNTER)
    make("only_xdp", 'SEC("xdp/lo") int f(void *ctx) { return XDP_PASS; }')
    make("indexed", USDT.replace("TARGET:target:note", f"{build('markers', options=['-O2'])}:markers:thread_43"))
    causes = {
        "text": "is no BPF object",
        "empty": "is no BPF object",
        "short": "is cut short",
        "host": "is for another architecture: it has code for",
        "damaged": "libbpf cannot load",
        "big_endian": "is for another architecture: it is big-endian",
        "no_btf": "has no BTF",
        "registers": "is for another architecture: it reads the registers of",
        "unrelocated": "cannot be relocated: this kernel has no struct task_struct.no_such_field",
        "unsafe": "the verifier refuses its program",
        "other_usdt": "layout of USDT arguments",
        "only_xdp": "so `attach` must name its hook",
        "indexed": "an object cannot read all the arguments",
    }
    probes = {name: f"file: {name}.bpf.o" for name in ("good", *causes)}
    for name, options, cause in (
        ("range", "constants: {small: 256}", "from 0 to 255"),
        ("word", "constants: {small: many}", '"many" is no'),
        ("misspelt", "constants: {smal: 1}", "did you mean small?"),
        ("folded", "constants: {folded: 1}", "it is not volatile"),
        ("changing", "constants: {changing: 1}", "is not read-only"),
        ("context", "attach: {on_call: {tracepoint: 'sched:sched_switch'}}", "does not fit tracepoint"),
        ("function", "attach: {on_cal: []}", "did you mean on_call?"),
    ):
        probes[name], causes[name] = f"file: constants.bpf.o, {options}", cause
    daemon = start("\n".join(f"{name}: {{program: {{{options}}}}}" for name, options in probes.items()))
    reported = {each["name"]: each for each in json.loads(daemon.cli("status", "--json").stdout)["probes"]}
    assert [name for name, each in reported.items() if each["state"] != "failed"] == ["good"]
    assert {name: reported[name]["cause"] for name in causes if causes[name] not in reported[name]["cause"]} == {}
    assert re.search(r'unrelocated.bpf.c:3: probe "unrelocated": .*\n  \{ return task->no_such_field; }', daemon.log)
    assert re.search(r'unsafe.bpf.c:3: probe "unsafe": .*\n  \*value \+= 1;', daemon.log)
    assert "is cut short" in cli("check", "--offline", "--config", daemon.config).stderr


def test_wrapping_counters_short_records_and_names_that_clash(start, make, target):
    make(
        "own",
        """
        struct pair { struct { __u32 port; } src; __u32 src_port; };
        struct note { struct pair pair; char text[8]; long last; };
        MAP(narrow, PERCPU_ARRAY, __u32, __u32, 1);
        MAP(pairs, HASH, struct pair, __u64, 4);
        struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); __type(value, struct note); }
            notes SEC(".maps");
        SEC("uprobe/TARGET:call") int BPF_KPROBE(on_call, long n)
        {
            static __u64 calls;
            struct note note = {{{1}, 2}, "abcdef", 3};
            __u32 zero = 0, *value = bpf_map_lookup_elem(&narrow, &zero);
            if (value)
                *value += n;
            ADD(calls, 1);
            add_to(&pairs, &note.pair, 1);
            return bpf_ringbuf_output(&notes, &note, 10, 0);
        }
        """,
    )
    daemon = start("""
        own: {program: {file: own.bpf.o, metrics: {narrow: {}, calls: {}, pairs: {labels: [src.port]}}}}
        clash: {program: {file: own.bpf.o, metrics: {pairs: {}}}}
    """)
    run(target, "cpu", 0, "one", 4_000_000_000, "cpu", 1, "one", (1 << 32) - 1)
    before = daemon.scrape().value("own_narrow_total")
    run(target, "cpu", 1, "one", 11)
    metrics = daemon.scrape()
    assert (before, metrics.value("own_narrow_total") - before) == (4_000_000_000 + (1 << 32) - 1, 11)
    assert metrics.value("own_calls_total") == metrics.value("own_pairs_total", src_port=1) == 3
    assert 'probe "clash": the label "src_port" is repeated' in daemon.log
    assert list(daemon.events("own", 1)[0].values())[3:] == [1, 2, "ab", None]


def test_a_name_that_two_variables_have_is_refused(start, make):
    make(
        "own",
        """
        __u64 slots[4];
        SEC("uprobe/TARGET:call") int first(void *ctx) { static __u64 total; ADD(total, 1); return 0; }
        SEC("uprobe/TARGET:nap") int second(void *ctx) { static __u64 total; ADD(total, 2); return 0; }
        """,
    )
    daemon = start("""
        as_map: {program: {file: own.bpf.o, metrics: {total: {}}}}
        as_sum: {program: {file: own.bpf.o, metrics: {slots: {type: histogram, slots: 3, sum: total}}}}
    """)
    for probe in ("as_map", "as_sum"):
        assert re.search(f'probe "{probe}": .* has several variables "total"', daemon.log)
