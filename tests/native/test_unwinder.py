"""The unwinder's process: what it may do, and what happens when it stalls, dies or grows."""

import contextlib
import os
import shutil
import struct
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from perfbpfd.base.children.process import python_command
from perfbpfd.reading.stacks import lookups, run
from perfbpfd.reading.stacks.messages import WantsMappedFile
from tests.support import tracebacks
from tests.support.daemon import wait_for
from tests.support.profiles import among, folded, held
from tests.support.workloads import build

WHOLE = "_start;main;direct;leaf"
STAMPS_EACH_LINE = """
import ctypes, sys
print("done")
for number, _ in enumerate(sys.stdin):
    ctypes.CDLL(sys.argv[1]).stamp(number)
    print("done")
"""
# It walks no stack while the file `gate` has any content.
BUSY = """
import os, select
def walk_later(*arguments, walk=child.walk):
    while os.fstat(gate).st_size:
        select.poll().poll(10)
    return walk(*arguments)
child.walk = walk_later
"""


@pytest.fixture
def paths(tmp_path):
    return shutil.copy(build("paths"), tmp_path)


@pytest.fixture
def process(paths):
    """It makes ten calls between each two pauses."""
    with held(paths, *("direct", 10, "pause", 0) * 5) as made:
        yield made
        made.run()


@pytest.fixture
def profile(engine, configure, paths, process):
    """Applies probes of these names, each with a profile and a label from usym()."""
    probe = f"{{uprobe: {paths}:leaf, profile: user, labels: {{from: usym(caller)}}, only: {{pid: {process.pid}}}}}"
    return lambda *names: engine.apply(configure("\n".join(f"{name}: {probe}" for name in names or ["hits"])))


def stacks_of(engine):
    weights = {}
    for (_, frames), weight in engine.profile("hits").weights().items():
        names = tuple(frame.name for frame in frames)
        weights[names] = weights.get(names, 0) + weight
    return among(weights, *WHOLE.split(";"), "[lost]")


def unwinders(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("stacks.child" in str(child.cmdline()))
    return found


def start_unwinders_with(monkeypatch, statements):
    prelude = "import ctypes; from perfbpfd.reading.stacks import child, files"
    monkeypatch.setattr(run, "python_command", lambda serve: python_command(f"{prelude}; {statements}; {serve}"))


def test_it_has_no_privilege_and_keeps_no_binary_open(engine, profile, process):
    profile()
    process.until_pause()
    assert stacks_of(engine) == {WHOLE: 10}
    [unwinder] = unwinders()
    for task in Path(f"/proc/{unwinder.pid}/task").iterdir():
        status = dict(line.split(":\t") for line in (task / "status").read_text().splitlines())
        assert {int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
        assert (status["Seccomp"], status["NoNewPrivs"], status["Uid"].split()) == ("2", "1", ["65534"] * 4)
    files = {target for fd in Path(f"/proc/{unwinder.pid}/fd").iterdir() if (target := os.readlink(fd))[0] == "/"}
    assert files == {f"/proc/{unwinder.pid}/statm", "/memfd:reading (deleted)"}


def test_it_gives_up_ambient_capabilities_and_needs_no_locked_memory(start, paths, process, tmp_path):
    """As under the unit, it cannot change its user. And the ring is larger than what it could map by itself."""
    capabilities = "+sys_admin,+dac_override,+sys_ptrace,+ipc_lock"
    prefix = ["prlimit", "--memlock=0", "setpriv", "--reuid=65533"]
    prefix += ["--inh-caps", capabilities, "--ambient-caps", capabilities]
    probes = f"hits: {{uprobe: {paths}:leaf, profile: user, only: {{pid: {process.pid}}}}}"
    daemon = start(probes, prefix=prefix, env={"CACHE_DIRECTORY": str(tmp_path / "cache")})
    process.until_pause()
    assert among(folded(daemon, "hits"), *WHOLE.split(";")) == {WHOLE: 10}
    [unwinder] = unwinders(daemon.process.pid)
    assert f"CapPrm:\t{0:016}" in Path(f"/proc/{unwinder.pid}/status").read_text() and unwinder.uids().real == 65533


def test_a_stopped_one_holds_up_no_scrape_or_reload_and_is_replaced(engine, profile, process, scrape, caplog):
    profile("hits", "other")
    process.until_pause()
    assert scrape().by("hits_total", "from") == {"direct": 10} and stacks_of(engine) == {WHOLE: 10}
    [first] = unwinders()
    first.suspend()
    process.until_pause()
    for action in (scrape, lambda: profile("hits", "third")):
        began = time.monotonic()
        action()
        assert time.monotonic() - began < 10
    assert "did nothing for 5 s; starting another" in caplog.text and not first.is_running()
    process.until_pause()
    assert scrape().by("hits_total", "from") == {"direct": 30}
    assert stacks_of(engine) == {WHOLE: 20, "[lost]": 10}


def test_a_new_one_is_told_the_names_of_python_functions_again(engine, configure, tmp_path, caplog):
    library = tracebacks.build_library(tmp_path)
    with held("/usr/bin/python3", "-uc", STAMPS_EACH_LINE, library) as process:
        process.lines_until("done")
        config = configure(tracebacks.probe(library, f"only: {{pid: {process.pid}}}"))
        engine.apply(config)
        process.lines_until("done")
        engine.profile("stamps")
        unwinders()[0].kill()
        wait_for(lambda: "starting another" in caplog.text)
        engine.apply(config)
        process.lines_until("done")
        [(_, before), (_, after)] = engine.profile("stamps").weights()
    assert before == after and "<module> (<string>)" in [frame.name for frame in after]


def test_a_busy_one_holds_up_no_reload_and_is_left_to_finish(engine, profile, process, monkeypatch, tmp_path):
    (tmp_path / "busy").write_text("yes")
    start_unwinders_with(monkeypatch, f"gate = child.os.open('{tmp_path}/busy', 0); exec({BUSY!r})")
    profile("hits", "other")
    before = unwinders()
    process.until_pause()
    profile("hits", "third")
    (tmp_path / "busy").write_text("")
    assert stacks_of(engine) == {WHOLE: 10} and unwinders() == before


@pytest.mark.parametrize(("bound", "reads"), [(384 << 20, 1), (1 << 20, 2)])
def test_above_its_bound_it_forgets_files_and_reads_them_again(
    engine, configure, paths, process, monkeypatch, bound, reads
):
    asked, answer = [], lookups.Lookups.answer
    monkeypatch.setattr(lookups.Lookups, "answer", lambda self, wanted: asked.append(wanted) or answer(self, wanted))
    start_unwinders_with(monkeypatch, f"child._BYTES_KEPT, child._LEAST_SECONDS_KEPT = {bound}, 0")
    engine.apply(configure(f"hits: {{uprobe: {paths}:leaf, profile: user, only: {{pid: {process.pid}}}}}"))
    turns_with_a_read = 0
    for turn in (1, 2):
        process.until_pause()
        assert stacks_of(engine) == {WHOLE: 10 * turn}
        turns_with_a_read += any(isinstance(each, WantsMappedFile) and each.mapping.path == paths for each in asked)
        asked.clear()
    assert turns_with_a_read == reads


def test_a_file_that_crashes_it_twice_is_named_and_left_out(engine, configure, paths, process, monkeypatch, caplog):
    crash = "lambda path, *rest: ctypes.string_at(8) if path.endswith('paths') else read(path, *rest)"
    start_unwinders_with(monkeypatch, f"read = files.ElfCode; files.ElfCode = {crash}")
    config = configure(f"hits: {{uprobe: {paths}:leaf, profile: user, only: {{pid: {process.pid}}}}}")
    engine.apply(config)
    for deaths in (1, 2):
        process.until_pause()
        wait_for(lambda deaths=deaths: caplog.text.count(f"SIGSEGV while reading {paths}; starting") == deaths)
        # This waits for the worker, which is starting the next.
        engine.apply(config)
    process.until_pause()
    assert stacks_of(engine) == {"[lost]": 20, "[truncated]": 10}
    assert f"{paths}, which is left out" in caplog.text


def test_a_file_that_needs_too_much_memory_is_named(engine, configure, tmp_path, caplog):
    library, program = tmp_path / "huge.so", shutil.copy(build("reloader"), tmp_path)
    source = "void enter(void (*hit)(void)) { hit(); }"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=source, text=True, check=True)
    content = bytearray(library.read_bytes())
    headers, count = struct.unpack_from("<Q12xH", content, 0x28)
    [symbols] = [at for at in range(headers, headers + 64 * count, 64) if content[at + 4] == 2]
    struct.pack_into("<Q", content, symbols + 32, 24 << 27)
    library.write_bytes(content)
    os.truncate(library, 4 << 30)
    with held(program, library) as process:
        engine.apply(configure(f"hits: {{uprobe: {program}:hit, profile: user, only: {{pid: {process.pid}}}}}"))
        process.until_pause()
        assert stacks_of(engine) == {"[truncated]": 1}
    wait_for(lambda: f"too little memory to read {library}" in caplog.text)
    assert "has died" not in caplog.text
