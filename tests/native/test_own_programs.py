"""Users' own bcc programs."""

import signal

from tests.support.daemon import wait_for
from tests.support.workloads import run

PROGRAM = """
struct key { u8 flag:1; u8 rest:7; s16 error; union { u32 address; u32 other; }; char comm[TASK_COMM_LEN]; };
struct totals { u64 calls; s32 last; };
struct note { u8 small; s64 wide; char text[5]; };
BPF_HASH(table, struct key, struct totals);
BPF_HISTOGRAM(linear, int, 8);
BPF_PERF_OUTPUT(notes);

int kprobe__on_call(struct pt_regs *ctx, long n)
{
    struct key key;
    struct totals zero = {};
    __builtin_memset(&key, 0, sizeof(key));
    key.flag = n & 1, key.error = -2, key.address = 0x0100007f;
    bpf_get_current_comm(&key.comm, sizeof(key.comm));
    if (n == -1) {
        table.delete(&key);
        return 0;
    }
    struct totals *totals = table.lookup_or_try_init(&key, &zero);
    if (totals)
        totals->calls++, totals->last = -n;
    linear.atomic_increment(n);
    struct note note;
    __builtin_memset(&note, 0, sizeof(note));
    note.small = n, note.wide = -n, note.text[0] = 'k';
    notes.perf_submit(ctx, &note, sizeof(note));
    return 0;
}
"""
CONFIG = """
own:
  ring_pages: 1
  program:
    file: own.c
    attach: {kprobe__on_call: {uprobe: "TARGET:call"}}
    metrics:
      calls: {map: table, value: calls, labels: {flag: flag, error: errno(error), from: inet(address), comm: comm}}
      last: {map: table, type: gauge, value: last, labels: [flag]}
      linear: {type: histogram, buckets: linear, slots: 3}
"""


def test_tables_and_outputs_are_read_as_bcc_describes_them(start, target, tmp_path):
    (tmp_path / "own.c").write_text(PROGRAM)
    daemon = start(CONFIG)
    run(target, "count", 5)
    metrics = daemon.scrape()
    assert metrics.by("own_calls_total", "flag", error="ENOENT", comm="target", **{"from": "127.0.0.1"}) == {
        "0": 3,
        "1": 2,
    }
    assert metrics.by("own_last", "flag") == {"0": -4, "1": -3}
    assert metrics.by("own_linear_bucket", "le") == {"0.0": 1, "1.0": 2, "2.0": 3, "+Inf": 5}
    assert metrics.value("own_linear_sum") is metrics.value("probe_hits_total") is None
    assert [(each["small"], each["wide"], each["text"]) for each in daemon.events("own", 5)] == [
        (n, -n, "k") for n in range(5)
    ]

    run(target, "one", -1, "one", 1)
    assert daemon.scrape().value("own_calls_total", flag=1) == 3
    daemon.process.send_signal(signal.SIGSTOP)
    run(target, "count", 5000)
    daemon.process.send_signal(signal.SIGCONT)
    books = daemon.scrape().books("own")
    assert books["events_delivered"] + books["events_lost"] == 5006


def test_complaints_show_the_users_own_line(start, tmp_path):
    opening = (
        "BPF_HASH(table, u64, u64);\n#define ONE \\\n 1\nint f(struct pt_regs *ctx, long n)\n{\n    u64 key = ONE;\n"
    )
    (tmp_path / "syntax.c").write_text(opening + "    return kee;\n}\n")
    (tmp_path / "unsafe.c").write_text(
        opening + "    u64 *value = table.lookup(&key);\n    *value += 1;\n    return 0;\n}\n"
    )
    daemon = start("""
        syntax: {program: {file: syntax.c, attach: {f: {uprobe: "TARGET:call"}}}}
        unsafe: {program: {file: unsafe.c, attach: {f: {uprobe: "TARGET:call"}}}}
        no_table: {program: {file: unsafe.c, attach: {f: {uprobe: "TARGET:call"}}, metrics: {tabel: {}}}}
        good: {uprobe: "TARGET:call"}
    """)
    assert daemon.scrape().by("probe_up", "probe") == {"syntax": 0, "unsafe": 0, "no_table": 0, "good": 1}
    assert "syntax.c:7: probe \"syntax\": use of undeclared identifier 'kee'" in daemon.log
    assert 'unsafe.c:8: probe "unsafe": the verifier refuses' in daemon.log
    assert "\n  *value += 1;\n" in daemon.log
    assert "did you mean table" in daemon.log


def test_zero_bytes_in_an_array_of_char_are_kept(start, target, tmp_path):
    (tmp_path / "own.c").write_text("""
        struct key { u32 first; struct { char address[4]; char text[4]; } inner; };
        BPF_HASH(table, struct key, u64);
        int f(struct pt_regs *ctx, long n)
        {
            struct key key = {};
            *(u32 *)key.inner.address = n;
            key.inner.text[0] = 'a', key.inner.text[2] = 'z';
            table.increment(key);
            return 0;
        }
    """)
    daemon = start("""
        own:
          program:
            file: own.c
            attach: {f: {uprobe: "TARGET:call"}}
            metrics: {table: {labels: {ip: inet(inner.address), text: inner.text}}}
    """)
    run(target, "one", 0x0100000A)
    assert daemon.scrape().by("own_table_total", "ip", text="a") == {"10.0.0.1": 1}


def test_a_reload_notices_an_edited_header(start, target, tmp_path):
    (tmp_path / "step.h").write_text("#define STEP 1\n")
    (tmp_path / "own.c").write_text(
        '#include "step.h"\nBPF_HASH(table, u32, u64);\n'
        "int f(struct pt_regs *ctx) { u32 key = 0; table.increment(key, STEP); return 0; }\n"
    )
    daemon = start('own: {program: {file: own.c, attach: {f: {uprobe: "TARGET:call"}}, metrics: {table: {}}}}')
    (tmp_path / "step.h").write_text("#define STEP 1000\n")
    assert daemon.cli("reload").returncode == 0
    run(target, "one", 1)
    assert daemon.scrape().value("own_table_total") == 1000


def test_hits_during_a_restart_count_though_ring_pages_changes(new_engine, keeper, configure, target, tmp_path):
    (tmp_path / "own.c").write_text(PROGRAM)
    config = configure(CONFIG.replace("own.c", str(tmp_path / "own.c")))
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        run(target, "count", 3)
    run(target, "count", 4)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config.replace("ring_pages: 1", "ring_pages: 2"))
        run(target, "count", 5)
        assert engine.snapshot().value("perfbpfd_own_calls_total") == 12


COUNTS_OR_DELETES = """
BPF_HASH(table, u64, u64);

/* An n below 100 is counted. 100 + n deletes the key n. */
int f(struct pt_regs *ctx, u64 n)
{
    if (n < 100) {
        table.increment(n);
    } else {
        u64 key = n - 100;
        table.delete(&key);
    }
    return 0;
}
"""


def test_idle_keys_keep_their_series_after_a_restart(new_engine, keeper, clock, configure, target, tmp_path):
    (tmp_path / "own.c").write_text(COUNTS_OR_DELETES)
    program = f'{{file: {tmp_path}/own.c, attach: {{f: {{uprobe: "TARGET:call"}}}}, metrics: {{table: {{}}}}}}'
    config = configure(f"own: {{program: {program}, max_series: 4}}")
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        run(target, "count", 4)
        assert engine.snapshot().value("perfbpfd_own_table_total") == 4
    # The program deletes the key 0. Only that series may make room in the full ledger.
    run(target, "one", 100)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)

        def has_made_room():
            clock.jump(600)
            return not engine.snapshot().value("perfbpfd_own_table_total", key="0")

        wait_for(has_made_room)
        assert [engine.snapshot().value("perfbpfd_own_table_total", key=key) for key in "123"] == [1, 1, 1]


LAYOUTS = """
typedef u16 port_t;
struct __attribute__((packed)) tight { u8 first; u32 second; s8 low:3; u64 across:61; };
struct wide { u32 id; unsigned __int128 address; struct { port_t port; char grid[2][2]; } peer; };
BPF_HASH(table, struct tight, u64);
BPF_PERF_OUTPUT(wides);
BPF_PERF_OUTPUT(mixed);
BPF_RINGBUF_OUTPUT(tights, 1);

int f(struct pt_regs *ctx, long n)
{
    struct tight tight = {1, 70000, -2, (1ull << 60) + n};
    struct wide wide;
    __builtin_memset(&wide, 0, sizeof(wide));
    wide.id = n, wide.address = 0x0102, wide.peer.port = 443, wide.peer.grid[1][0] = 0xab;
    table.increment(tight);
    wides.perf_submit(ctx, /* not mixed.perf_submit(ctx, &tight, 1) */
                      &wide, sizeof(wide));
    mixed.perf_submit(ctx, &wide, sizeof(wide));
    mixed.perf_submit(ctx, &tight, sizeof(tight));
    tights.ringbuf_output(&tight, sizeof(tight), 0);
    struct tight *reserved = tights.ringbuf_reserve(sizeof(tight));
    if (reserved) {
        *reserved = tight, reserved->first = 2;
        tights.ringbuf_submit(reserved, 0);
    }
    return 0;
}
"""


def test_layouts_are_the_compilers(start, target, tmp_path):
    (tmp_path / "own.c").write_text(LAYOUTS)
    daemon = start('own: {program: {file: own.c, attach: {f: {uprobe: "TARGET:call"}}, metrics: {table: {}}}}')
    run(target, "one", 7)
    tight = {"second": 70000, "low": -2, "across": (1 << 60) + 7}
    assert daemon.scrape().value("own_table_total", first=1, **tight) == 1
    events = [{key: each[key] for key in list(each)[2:]} for each in daemon.events("own", 3)]
    assert sorted(events, key=lambda each: each["output"]) == [
        {"output": "tights", "first": 1, **tight},
        {"output": "tights", "first": 2, **tight},
        {"output": "wides", "id": 7, "address": "0201" + "00" * 14, "peer_port": 443, "peer_grid": "0000ab00"},
    ]
    assert "mixed is not read" in daemon.log


def test_what_only_bccs_own_attaching_provides_is_refused_with_its_cause(start, tmp_path):
    (tmp_path / "usdt.c").write_text("int f(void *ctx) {\n long n; bpf_usdt_readarg(1, ctx, &n); return n; }")
    (tmp_path / "call.c").write_text("int syscall__f(struct pt_regs *ctx, long n) { return n; }")
    daemon = start("""
        usdt: {program: {file: usdt.c, attach: {f: {usdt: "TARGET:target:note"}}}}
        call: {program: {file: call.c, attach: {syscall__f: {uprobe: "TARGET:call"}}}}
    """)
    assert daemon.scrape().by("probe_up", "probe") == {"usdt": 0, "call": 0}
    assert 'usdt.c:2: probe "usdt": bpf_usdt_readarg works only where bcc itself attaches' in daemon.log
    assert "bcc reads the arguments of syscall__f as those of a system call" in daemon.log
    assert "root" not in daemon.log.replace(str(tmp_path), "")
