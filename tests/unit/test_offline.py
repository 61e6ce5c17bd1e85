"""What `check --offline` finds without a kernel, and what it must leave to one."""

import pytest

from perfbpfd.outputs.cli import main
from perfbpfd.probes.catalog import bundled


def check(tmp_path, capsys, probe, include=""):
    (tmp_path / "f.yaml").write_text(f"include: [{include}]\nprobes:\n  {probe}")
    return main(["check", "--offline", "--config", str(tmp_path / "f.yaml")]), capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("kprobe: f, filter: comm > 5", "comm is not a number"),
        ("kprobe: f, filter: pid == nginx", '"nginx" is no value'),
        ("kprobe: f, filter: comm == a-name-of-more-than-15-bytes", "only the first 15 bytes"),
        ("kprobe: f, filter: errno(retval) == ENOENTT", "did you mean ENOENT"),
        ("kprobe: f, filter: signal(args.sig) == SIGKIL", "did you mean SIGKILL"),
        ("kprobe: f, filter: uid == -1", "which is unsigned"),
        ("kprobe: f, filter: container_id == abc", "cannot be compared by name"),
        ("kprobe: f, filter: peer(args.sk) == 10.0.0.0/33", "no address or network"),
        ("kprobe: f, filter: pid ~ 12*", "compares strings"),
        ("kprobe: f, filter: pid == comm", "compares a number with"),
        ("kprobe: f, sum: comm", "a measure needs a number"),
        ("kprobe: f, sum: path(args.file)", "a measure needs a number"),
        ("kprobe: f, labels: {l: str(pid)}", "str() needs a pointer"),
        ("kprobe: f, labels: {l: inet(comm)}", "inet() needs an address"),
        ("kprobe: f, labels: {l: pid.tgid}", 'has no field "tgid"'),
        ("kprobe: f, labels: {l: comm + 1}", "+ needs a number"),
        ("kprobe: f, labels: {l: comm if pid > 1 else 0}", "different kinds"),
        ("kprobe: f, labels: {l: {value: unit, map: {a..b: c}}}", "needs a number"),
        ("uprobe: /a:f, labels: {l: arg0.count}", "say which: .as(STRUCT)"),
        ("kprobe: f, sum: entry(retval)", "not known yet at the entry"),
        ("tracepoint: a:b, sum: exit(args.x)", "no return for exit()"),
        ("syscall: read, sum: arg6", "cannot supply arg6"),
        ("timer: 10s, sum: arg0", "a timer cannot supply arg0"),
        ("timer: 1us", "from 1ms to 24h"),
        ("kprobe: f, latency: {until: {kprobe: g, when: latency > 1s}}", "not known yet in `when`"),
        ("kprobe: f, latency: {until: {kprobe: g, labels: {l: exit(arg0)}}}", "do not apply inside `until`"),
        ("kprobe: f, events: [pid], latency: {until: {kprobe: g, events: [pid]}}", 'the field "pid" is repeated'),
        ("kprobe: f, labels: [pid], metrics: {a: {labels: [pid]}}", 'the label "pid" is repeated'),
        ("kprobe: f, sum: arg0, metrics: {a: {}}", "put them under `metrics`"),
        ("kprobe: f, metrics: {}", "`metrics` is empty"),
        ("kprobe: f, metrics: {a: {latency: {timeout: 1s}}, b: {latency: {timeout: 2s}}}", "timeout is given twice"),
        ("kprobe: f, metrics: {a_bytes: {}, a: {sum: {value: arg0, unit: bytes}}}", "collides"),
        ("perf_event: cpu-clock, labels: [phys_addr]", "only faults and precise events"),
        ("perf_event: cycles, filter: mem_op == lode", "did you mean load"),
        ("perf_event: cycles, filter: 'weight > 1, ins_lat > 1'", "either a weight or its three parts"),
        ("perf_event: {event: page-faults, precise: 2}", "is a software event"),
    ],
)
def test_what_no_kernel_would_run_fails_with_its_line(tmp_path, capsys, options, words):
    status, said = check(tmp_path, capsys, f"p: {{{options}}}")
    assert status == 2 and "f.yaml:3: " in said and words in said


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("kprobe: f, sum: (arg0 & 0xf00) >> 8", ""),
        ("kprobe: f, sum: arg0 >> 8 & 15 * 2", ""),
        ("kprobe: f, sum: arg0 / 0", "divides by zero"),
        ("syscall: execve, events: {third: 'args.argv[3]'}", ""),
        ("kprobe: f, latency: {until: {kprobe: f, filter: arg1 == 3}}", "write `when`"),
        ("kprobe: f, latency: {until: {kprobe: g, filter: arg1 == 3}}", ""),
        ("tracepoint: a:b, filter: 'args.name == ip, args.state == SOME_STATE, ppid == pid'", ""),
    ],
)
def test_warnings(tmp_path, capsys, options, words):
    status, said = check(tmp_path, capsys, f"p: {{{options}}}")
    assert status == 0 and words in said and bool(said) == bool(words)


def test_the_bundled_probes_pass_without_a_word(tmp_path, capsys):
    assert check(tmp_path, capsys, "heap: {only: {pid: 1}}", include=", ".join(bundled())) == (0, "")
