"""User stacks. Each probe has `only`, so that the daemon follows the mappings of no other process."""

import contextlib
import ctypes
import mmap
import os
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.stacks import rule_table
from tests.support.browser import Browser
from tests.support.daemon import cli, get, sh, wait_for
from tests.support.profiles import among, folded, held, parse_folded
from tests.support.workloads import build

OWN = ("_start", "main", "direct", "sorting", "compare", "leaf", "handler", "signalled", "in_thread", "wide", "deep")
PIDFD_GETFD = 438
MARKUP = "</script><img src=x onerror=document.title=1>;jit"


@pytest.fixture
def paths(tmp_path):
    return shutil.copy(build("paths"), tmp_path)


@pytest.fixture
def watch(start):
    """Starts a daemon for one run of a program. In the probes, HERE stands for `only` that process."""
    with contextlib.ExitStack() as stack:

        def begin(probes, program, *steps, **options):
            process = stack.enter_context(held(program, *steps))
            stack.callback(Path(f"/tmp/perf-{process.pid}.map").unlink, missing_ok=True)
            text = probes.replace("HERE", f"only: {{pid: {process.pid}}}").replace("PROGRAM", str(program))
            return start(text, **options), process

        yield begin


def unwinder_of(daemon):
    [unwinder] = [child for child in psutil.Process(daemon.process.pid).children() if "stacks" in str(child.cmdline())]
    return unwinder


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def make_every_step_outermost(daemon):
    """Spoils the table as new code at an old address would, through the unwinder's own descriptor."""
    pid = unwinder_of(daemon).pid
    [descriptor] = [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "bpf-map" in os.readlink(fd)]
    with Handle(os.pidfd_open(pid)) as process:
        fd = ctypes.CDLL(None).syscall(PIDFD_GETFD, process.fd, int(descriptor.name), 0)
    with Handle(fd), mmap.mmap(fd, rule_table.SIZE) as table, memoryview(table).cast("Q") as words:
        for index, word in enumerate(words):
            words[index] = word and word | rule_table.OUTERMOST


def test_two_paths_have_their_weights_after_the_program_has_exited(watch, paths):
    probes = """
        hits: {uprobe: PROGRAM:leaf, profile: [user, kernel], HERE}
        summed: {uprobe: PROGRAM:leaf, sum: {value: arg0, unit: bytes, scale: 512}, profile: user, HERE}
    """
    daemon, process = watch(probes, paths, "direct", 3000, "sorting", 400)
    direct, sorting = process.counts()
    stacks = folded(daemon, "hits")
    assert among(stacks, *OWN) == {"_start;main;direct;leaf": direct, "_start;main;sorting;compare;leaf": sorting}
    assert among(stacks, "qsort", "qsort_r", "[lost]").keys() <= {"qsort_r", "qsort", "qsort;qsort_r"}
    summed = folded(daemon, "summed")
    assert among(summed, "direct", "sorting") == {"direct": 3 * 512 * direct, "sorting": 5 * 512 * sorting}
    assert sum(summed.values()) == daemon.scrape().value("summed_bytes_total")
    assert "sampled" not in daemon.scrape().text


def test_signals_threads_wide_frames_and_stacks_that_are_too_deep(watch, paths):
    steps = "wide", 52000, "signalled", 7, "threaded", 11, "wide", 20000, "deep", 3, "deep", 300
    daemon, process = watch("hits: {uprobe: PROGRAM:leaf, profile: user, HERE}", paths, *steps)
    process.run()
    assert among(folded(daemon, "hits"), *OWN) == {
        "_start;main;signalled;handler;leaf": 7,
        "in_thread;direct;leaf": 11,
        "_start;main;wide;leaf": 1,
        "[truncated];wide;leaf": 1,
        "_start;main;deep;deep;deep;deep;leaf": 1,
        f"[truncated];{'deep;' * 255}leaf": 1,
    }


def test_a_program_walks_known_stacks_itself_and_a_wrong_step_is_found_out(watch, paths):
    """No ring could hold so many copies, and the unwinder sleeps meanwhile."""
    steps = ("sorting", 50, "wide", 64, "pause", 0) * 2 + (
        "direct",
        1,
        "pause",
        0,
        "direct",
        12_000,
        "pause",
        0,
        "direct",
        1,
    )
    daemon, process = watch("hits: {uprobe: PROGRAM:leaf, profile: user, HERE}", paths, *steps)
    sorting = 0
    for turn in (1, 2):
        sorting += process.until_pause()[0]
        assert among(folded(daemon, "hits"), *OWN) == {
            "_start;main;sorting;compare;leaf": sorting,
            "_start;main;wide;leaf": turn,
        }
    process.until_pause()
    folded(daemon, "hits")
    with stopped(unwinder_of(daemon)):
        process.until_pause()
    assert among(folded(daemon, "hits"), "direct", "[lost]") == {"direct": 12_001}
    make_every_step_outermost(daemon)
    process.run()
    assert among(folded(daemon, "hits"), "direct", "[lost]") == {"direct": 12_001, "[lost]": 1}


def test_only_slow_calls_have_stacks_and_return_probes_do_not_hide_callers(watch, paths):
    probes = """
        slow:
          uprobe: PROGRAM:nap
          filter: latency > 15ms
          latency:
          profile: user
          events: {stack: ustack, from: usym(caller)}
          HERE
        outer: {uprobe: [PROGRAM:short_sleeper, PROGRAM:long_sleeper], latency: , HERE}
    """
    daemon, process = watch(probes, paths, "short", 3, "long", 2)
    short, long = process.counts()
    stacks = among(folded(daemon, "slow"), "main", "timed", "short_sleeper", "long_sleeper", "nap")
    assert 60e6 <= stacks.pop("main;timed;short_sleeper;nap") <= short
    assert 120e6 <= stacks.pop("main;timed;long_sleeper;nap") <= long
    assert stacks == {}
    assert sum(folded(daemon, "slow").values()) == round(1e9 * daemon.scrape().value("slow_seconds_sum"))
    events = daemon.events("slow", 5)
    assert [event["from"] for event in events] == ["short_sleeper"] * 3 + ["long_sleeper"] * 2
    assert all(event["stack"][:4] == ["nap", event["from"], "timed", "main"] for event in events)


def test_one_hit_in_ten_has_an_event_and_a_stack(watch, paths):
    probes = (
        "tenth: {uprobe: PROGRAM:leaf, labels: {from: usym(caller)}, profile: user, events: [arg0], sample: 10, HERE}"
    )
    daemon, process = watch(probes, paths, "direct", 700, "signalled", 305)
    process.run()
    metrics, stacks = daemon.scrape(), among(folded(daemon, "tenth"), "direct", "handler")
    assert metrics.by("tenth_total", "from") == {"direct": 700, "handler": 305}
    assert metrics.books("tenth")["events_delivered"] in (100, 101)
    assert sum(stacks.values()) == 1005 and abs(stacks["direct"] - 700) < 10


def test_series_that_need_the_same_name_all_show_in_the_first_scrape(watch, paths):
    probes = """
        first: {uprobe: PROGRAM:leaf, labels: {from: usym(caller)}, HERE}
        second: {uprobe: PROGRAM:leaf, labels: {from: usym(caller)}, HERE}
    """
    daemon, process = watch(probes, paths, "direct", 20)
    process.run()
    metrics = daemon.scrape()
    assert metrics.by("first_total", "from") == metrics.by("second_total", "from") == {"direct": 20}


def test_an_address_that_other_code_takes_over_never_keeps_its_name(watch, tmp_path):
    libraries = [tmp_path / f"{name}.so" for name in ("first", "other")]
    for path in libraries:
        source = f"void in_{path.stem}(void (*hit)(void)) {{ hit(); }} void enter(void *hit) {{ in_{path.stem}(hit); }}"
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", path, "-xc", "-"], input=source, text=True, check=True)
    probes = "hits: {uprobe: PROGRAM:hit, labels: {from: usym(caller)}, profile: user, HERE}"
    daemon, process = watch(probes, shutil.copy(build("reloader"), tmp_path), *libraries)
    address = process.until_pause()
    assert daemon.scrape().by("hits_total", "from") == {"in_first": 1}
    assert process.until_pause() == address
    assert daemon.scrape().by("hits_total", "from") == {"in_first": 1, "[unknown]": 1}
    assert among(folded(daemon, "hits"), "in_first", "in_other") == {"in_first": 1, "in_other": 1}


def test_stacks_past_the_limit_overflow(watch, paths):
    probes = "few: {uprobe: PROGRAM:leaf, profile: {stacks: [user], max_stacks: 1}, HERE}"
    daemon, process = watch(probes, paths, "direct", 5, "deep", 1, "deep", 2)
    process.run()
    assert among(folded(daemon, "few"), "direct", "deep", "[overflow]") == {"direct": 5, "[overflow]": 2}


def test_what_the_unwinder_could_not_take_is_lost_and_it_comes_back(watch, paths):
    daemon, process = watch("hits: {uprobe: PROGRAM:leaf, profile: user, HERE}", paths, "direct", 40_000)
    unwinder = unwinder_of(daemon)
    with stopped(unwinder):
        process.run()
    stacks = among(folded(daemon, "hits"), "direct", "[lost]")
    assert stacks["direct"] + stacks["[lost]"] == 40_000
    unwinder.kill()
    daemon.wait_for_log("starting another")
    with held(paths, "deep", 1) as second:
        assert daemon.reload(daemon.config.read_text().replace(str(process.pid), str(second.pid))).returncode == 0
        second.run()
    assert among(folded(daemon, "hits"), "direct", "[lost]", "deep") == {**stacks, "deep;deep": 1}


def test_a_restart_keeps_the_total_and_the_exemplars(configure, paths, keeper):
    with held(paths, "direct", 10) as process:
        measure = "histogram: {value: arg0, exemplar: [comm]}"
        config = configure(f"hits: {{uprobe: {paths}:leaf, {measure}, profile: user, only: {{pid: {process.pid}}}}}")
        daemon = keeper.start(config)
        process.run()
    assert daemon.stop() == 0
    again = keeper.start(config)
    assert folded(again, "hits") == {("[lost]",): 30}
    assert b'# {comm="paths"} 3 ' in get(again.port, headers={"Accept": "application/openmetrics-text"}).body


@pytest.mark.parametrize(
    ("name", "options", "function", "path"),
    [
        ("thrower", (), "shop::parse", "_start;main;shop::parse(int)"),
        ("crab", (), "crab::shop::parse", "_start;main;crab::main;crab::shop::parse"),
        ("gopher", ("-ldflags=-s -w",), "main.(*Conn).Write", "runtime.goexit;main.(*Conn).Write"),
    ],
)
def test_other_languages_reach_their_start(watch, tmp_path, name, options, function, path):
    program = shutil.copy(build(name, options=options), tmp_path)
    daemon, process = watch(f'hits: {{uprobe: "PROGRAM:{function}", profile: user, HERE}}', program)
    process.run()
    assert among(folded(daemon, "hits"), *path.split(";")) == {path: daemon.scrape().value("hits_total")}


def test_pprof_opens_and_has_labels_and_build_ids(watch, paths, tmp_path):
    sh(f"strip --strip-symbol=direct {paths}")
    daemon, process = watch("hits: {uprobe: PROGRAM:leaf, labels: [comm], profile: user, HERE}", paths, "direct", 9)
    process.run()
    (tmp_path / "profile").write_bytes(get(daemon.port, "/profile/hits").body)
    raw = sh(f"go tool pprof -symbolize=none -raw {tmp_path}/profile")
    build_id = sh(f"readelf -n {paths}").split("Build ID: ")[1].split()[0]
    offset = int(sh(f"nm {build('paths')} | grep ' direct$'").split()[0], 16)
    assert "hits/count" in raw and "comm:[paths]" in raw and f"{paths} {build_id}" in raw
    top = [line.split() for line in sh(f"go tool pprof -symbolize=none -top {tmp_path}/profile").splitlines()]
    assert {row[-1]: (row[0], row[3]) for row in top if row[-1] in ("leaf", f"paths+{offset:#x}")} == {
        "leaf": ("9", "9"),
        f"paths+{offset:#x}": ("0", "9"),
    }


def test_a_flame_graph_in_a_browser(watch, paths, tmp_path):
    daemon, process = watch("hits: {uprobe: PROGRAM:leaf, profile: user, HERE}", paths, "generated", 30, "direct", 10)
    process.run()
    jit = MARKUP.replace(";", ":")
    assert among(folded(daemon, "hits"), "main", jit, "direct") == {f"main;{jit};direct": 30, "main;direct": 10}
    assert 'href="profile/hits?format=html"' in get(daemon.port, "/").body.decode()
    with Browser(tmp_path) as browser:
        browser.open(f"http://127.0.0.1:{daemon.port}/profile/hits?format=html")
        widths = "Object.fromEntries([...graph.children].map((box) => [box.textContent, box.style.width]))"
        assert browser.evaluate(widths)[MARKUP] == "75%"
        assert browser.evaluate("[document.title, document.images.length]") == ["hits: flame graph", 0]
        browser.evaluate("search.value = 'ONERROR'; search.dispatchEvent(new Event('input'))")
        assert browser.evaluate("matched.textContent") == "Matched: 30, 75.00%"
        browser.evaluate("document.querySelector('.match').click()")
        assert browser.evaluate(widths)[MARKUP] == "100%"


def test_wrong_requests_are_refused_and_a_window_has_only_its_own_hits(watch, paths):
    probes = "hits: {uprobe: PROGRAM:leaf, profile: user, HERE}\nplain: {uprobe: PROGRAM:leaf}"
    daemon, process = watch(probes, paths, "direct", 4)
    process.run()
    assert folded(daemon, "hits", "&seconds=0.1") == {}
    wrong = [
        "plain",
        "absent",
        "",
        *(f"hits?{query}" for query in ("format=svg", "seconds=0", "seconds=601", "seconds=nan")),
    ]
    assert [get(daemon.port, f"/profile/{path}").status for path in wrong] == [404] * 3 + [400] * 4
    with contextlib.ExitStack() as waiting:

        def is_full():
            client = waiting.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
            client.sendall(b"GET /profile/hits?seconds=600 HTTP/1.1\r\n\r\n")
            return get(daemon.port, "/profile/hits").status == 429

        wait_for(is_full)
        assert daemon.scrape().value("hits_total") == 4
    wait_for(lambda: get(daemon.port, "/profile/hits").status == 200)
    assert sum(parse_folded(daemon.cli("profile", "hits").stdout).values()) == 4
    refused = daemon.cli("profile", "plain")
    assert refused.returncode == 1 and "has no profile" in refused.stderr


def test_the_command_needs_no_daemon(paths, tmp_path):
    os.mkfifo(tmp_path / "go")
    with subprocess.Popen(
        ["sh", "-c", f"read line < {tmp_path}/go; exec {paths} direct 6"], stdout=subprocess.DEVNULL
    ) as child:
        release = f"echo > {tmp_path}/go; while ! grep -q zombie /proc/{child.pid}/status; do :; done"
        arguments = f"uprobe:{paths}:leaf", "--pid", child.pid, "--sum", "arg0", "-o", tmp_path / "out.folded"
        done = cli("profile", *arguments, "--", "sh", "-c", release)
    assert done.returncode == 0 and "a weight of 18" in done.stderr, done.stderr
    assert among(parse_folded((tmp_path / "out.folded").read_text()), *OWN) == {"_start;main;direct;leaf": 18}
    assert cli("profile", "cpu_profile", "-o", tmp_path / "out.svg").returncode == 2
