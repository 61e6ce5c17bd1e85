"""User stacks through native code that lacks .eh_frame, a name or a first thread, and through inlined calls."""

import contextlib
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import sh, wait_for
from tests.support.profiles import among, held
from tests.support.workloads import SOURCES

SOURCE = SOURCES / "depths.c"
NO_RULES = "-fno-asynchronous-unwind-tables"
BUILDS = {
    "debug_frame": f"gcc -O2 -g {NO_RULES} SOURCE -o OUT",
    "frame_pointers": f"gcc -O0 {NO_RULES} SOURCE -o OUT",
    "bare": f"gcc -O2 {NO_RULES} SOURCE -o OUT",
    "musl_dynamic": "musl-gcc -O2 SOURCE -o OUT",
    "musl_static": f"musl-gcc -O2 -static {NO_RULES} SOURCE -o OUT",
    "musl_stripped": "strip -K leaf musl_static -o OUT",
    "separate": "objcopy --only-keep-debug --compress-debug-sections debug_frame OUT.debug"
    " && objcopy --strip-all --add-gnu-debuglink=OUT.debug debug_frame OUT",
}
WHOLE = {
    "in_thread;leaf": 1,
    "_start;main;plain;leaf": 1,
    "_start;main;growing;leaf": 1,
    "_start;main;sorting;compare;leaf": 1,
    "_start;main;signalled;handler;leaf": 1,
}
OWN = {name for stack in WHOLE for name in stack.split(";")}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("depths")
    for name, command in BUILDS.items():
        sh(f"cd {folder} && {command.replace('SOURCE', str(SOURCE)).replace('OUT', name)}")
    return {name: folder / name for name in BUILDS}


def probe(name, target, process):
    labels = "labels: {from: usym(caller)}"
    return f"{name}: {{uprobe: {target}, profile: user, {labels}, only: {{pid: {process.pid}}}}}"


def frames_of(engine, name):
    return [frames for (_, frames), weight in engine.profile(name).weights().items() for _ in range(weight)]


def names_of(engine, name):
    return Counter(tuple(frame.name for frame in frames) for frames in frames_of(engine, name))


def line_of(function):
    return 1 + next(n for n, line in enumerate(SOURCE.read_text().splitlines()) if f"/* in {function} */" in line)


def test_stacks_are_whole_however_the_program_was_built(engine, configure, scrape, programs):
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(held(path)) for name, path in programs.items()}
        probes = [probe(name, f"{programs[name]}:leaf", process) for name, process in processes.items()]
        probes.append(probe("sleeps", f"{programs['musl_static']}:__syscall_cp_c", processes["musl_static"]))
        engine.apply(configure("\n".join(probes)))
        for process in processes.values():
            process.until_pause()
        stacks = {name: names_of(engine, name) for name in (*programs, "sleeps")}
        metrics = scrape()
    sleeps, stripped = stacks.pop("sleeps"), stacks.pop("musl_stripped")
    assert {name: among(each, *OWN) for name, each in stacks.items()} == dict.fromkeys(stacks, WHOLE)
    assert among(sleeps, "_start", "main", "usleep")["_start;main;usleep"] == 1 and not among(sleeps)
    assert ("__clone", "start", "in_thread", "leaf") in stacks["musl_static"]
    assert sorted(map(len, stripped)) == sorted(map(len, stacks["musl_static"])) and not among(stripped)
    for name in ("debug_frame", "separate"):
        [inlined] = [frames[-4:-1] for frames in frames_of(engine, name) if frames[-2].name == "inner"]
        expected = [(function, str(SOURCE), line_of(function)) for function in ("plain", "outer", "inner")]
        assert [(frame.name, frame.source, frame.line) for frame in inlined] == expected
        assert metrics.by(f"{name}_total", "from").keys() == {"in_thread", "plain", "growing", "compare", "handler"}


def test_a_process_whose_first_thread_has_ended_leads_to_its_deleted_program(engine, configure, programs, tmp_path):
    program = Path(shutil.copy(programs["bare"], tmp_path))
    with subprocess.Popen([program, "waits"], stdin=subprocess.PIPE, bufsize=0) as process:
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        engine.apply(configure(probe("hits", f"{program}:leaf", process)))
        program.unlink()
        process.stdin.write(b"\n")
        wait_for(lambda: frames_of(engine, "hits"))
        assert among(names_of(engine, "hits"), *OWN) == {"in_thread;leaf": 1}


def test_a_program_that_runs_from_a_memfd_has_its_names(engine, configure, programs):
    script = f"""import os
fd = os.memfd_create("depths")
os.write(fd, open("{programs["bare"]}", "rb").read())
os.execve(fd, ["depths"], {{}})"""
    with held(sys.executable, "-Sc", script) as process:
        engine.apply(configure(probe("hits", "libc:usleep", process)))
        process.until_pause()
        assert among(names_of(engine, "hits"), *OWN) == {"_start;main": 1}


def test_builtins_of_a_stripped_node_are_walked(engine, configure, tmp_path):
    node = tmp_path / "node"
    sh(f"strip {shutil.which('node') or pytest.skip('node is not installed')} -o {node}")
    script = "[1].map(() => os.getPriority()); console.log('paused'); fs.readSync(0, Buffer.alloc(1))"
    with held(node, "-e", script) as process:
        engine.apply(configure(probe("hits", "libc:getpriority", process)))
        process.until_pause()
        assert among(names_of(engine, "hits"), "__libc_start_main") == {"__libc_start_main": 1}
