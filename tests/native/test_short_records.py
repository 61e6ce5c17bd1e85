"""Records that a user's program sends short through a perf event array, which the kernel pads with stale bytes."""

import json

import pytest

from perfbpfd.compiling.loaders import short_records
from tests.support.objects import object_from
from tests.support.workloads import run

RECORD = "struct record { u8 a; u8 b; u16 c; u32 d; char text[6]; u16 e; u32 f; };"
WHOLE = {"a": 1, "b": 2, "c": 3, "d": 4, "text": "abcdef", "e": 5, "f": 6}
ENDS = {"a": 1, "b": 2, "c": 4, "d": 8, "e": 16, "f": 20}
# It sends as many bytes as the call's argument says.
BODY = 'struct record record = {1, 2, 3, 4, {"abcdef"}, 5, 6}; u64 size = PT_REGS_PARM1(ctx); if (size <= 20)'
FOR_BCC = f"""
{RECORD}
BPF_PERF_OUTPUT(out);
int f(struct pt_regs *ctx) {{ {BODY} out.perf_submit(ctx, &record, SIZE); return 0; }}
"""
FOR_LIBBPF = f"""
typedef __u8 u8; typedef __u16 u16; typedef __u32 u32; typedef __u64 u64;
{RECORD}
struct {{ __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(value, struct record); }} out SEC(".maps");
static __noinline int send(void *ctx, void *output, struct record *record, u64 size)
{{ return bpf_perf_event_output(ctx, output, BPF_F_CURRENT_CPU, record, SIZE); }}
SEC("uprobe/TARGET:call") int f(struct pt_regs *ctx) {{ {BODY} send(ctx, &out, &record, size); return 0; }}
"""
COUNTED = """
metrics:
  counters:
    - name: out
      help: Records
      perf_event_array: true
      labels:
        - {name: a, size: 1, padding: 3, decoders: [{name: uint}]}
        - {name: d, size: 4, decoders: [{name: uint}]}
        - {name: text, size: 6, padding: 2, decoders: [{name: string}]}
"""


def expected(size):
    text = "abcdef"[: size - 8] if size > 8 else None
    return {name: text if name == "text" else value if ENDS[name] <= size else None for name, value in WHOLE.items()}


@pytest.fixture
def events_of(engine, configure, target, tmp_path):
    """Runs a program, sends whole records until its ring has wrapped, and returns the events of these calls."""

    def send(kind, size, calls):
        log = tmp_path / "events"
        if kind == "bcc":
            (tmp_path / "own.c").write_text(FOR_BCC.replace("SIZE", size))
            program = f'file: {tmp_path}/own.c, attach: {{f: {{uprobe: "TARGET:call"}}}}'
        else:
            source = FOR_LIBBPF.replace("SIZE", size).replace("TARGET", str(target))
            program = f"file: {object_from(tmp_path, 'own', source)}"
        config = configure(f"own: {{program: {{{program}}}, ring_pages: 1}}")
        engine.apply(config.replace("event_log: stdout", f"event_log: {log}"))
        assert [view.cause for view in engine.views()] == [""]
        for sizes in ([20] * 60, [20] * 60, calls):
            run(target, "cpu", 0, *(word for each in sizes for word in ("one", each)))
            engine.snapshot()
        engine.close()
        events = [json.loads(line) for line in log.read_text().splitlines()]
        return [{name: event[name] for name in WHOLE} for event in events[120:]]

    return send


@pytest.mark.parametrize("kind", ["bcc", "object"])
def test_a_record_of_any_length_has_only_the_fields_that_were_sent(events_of, kind):
    assert events_of(kind, "size", range(21)) == [expected(size) for size in range(21)]


@pytest.mark.parametrize("kind", ["bcc", "object"])
@pytest.mark.parametrize(("size", "sent"), [("16", [16, 16]), ("size == 1 ? 13 : 20", [13, 20])])
def test_so_has_one_of_a_constant_length(events_of, kind, size, sent):
    assert events_of(kind, size, [1, 2]) == list(map(expected, sent))


def test_a_record_for_which_no_buffer_is_free_is_counted_and_has_no_fields(events_of, monkeypatch):
    open_buffers = short_records.Sender.open_buffers

    def all_taken(sender):
        buffers = short_records.bpf.Map(sender.buffers, open_buffers(sender), cpus=1)
        for index in range(sender.buffers.entries):
            buffers.update(index.to_bytes(4, "little"), b"\1" * sender.buffers.value_size)
        return buffers.handle

    monkeypatch.setattr(short_records.Sender, "open_buffers", all_taken)
    assert events_of("object", "size", [16, 20]) == [dict.fromkeys(WHOLE), WHOLE]


def test_a_counted_record_leaves_the_labels_that_it_lacks_empty(engine, scrape, configure, target, tmp_path):
    object_from(tmp_path, "theirs", FOR_LIBBPF.replace("SIZE", "size").replace("TARGET", str(target)))
    (tmp_path / "theirs.yaml").write_text(COUNTED)
    engine.apply(configure(f"theirs: {{ebpf_exporter: {tmp_path}/theirs.yaml}}"))
    run(target, "count", 21)
    counts = {
        tuple(labels.get(name, "") for name in ("a", "d", "text")): value
        for labels, value in scrape().select("ebpf_exporter_out")
    }
    cut_texts = {("1", "4", "abcdef"[:length]): 1 for length in range(6)}
    assert counts == {("", "", ""): 1, ("1", "", ""): 7, **cut_texts, ("1", "4", "abcdef"): 7}
