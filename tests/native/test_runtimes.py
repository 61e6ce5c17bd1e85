"""Frames of Python and Java, against the tracebacks that programs print themselves.

PERFBPFD_PYTHONS and PERFBPFD_JAVAS name other programs than the distribution's, with colons between them.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from perfbpfd.reading.stacks.runtimes.cpython.layouts import LAYOUTS
from tests.support import tracebacks
from tests.support.profiles import held
from tests.support.workloads import run

NODE_SCRIPT = """
function inner() { return require('os').uptime(); }
function outer() { return inner(); }
console.log('ready');
process.stdin.on('data', () => { outer(); console.log('done'); });
"""
PYTHONS = os.environ.get("PERFBPFD_PYTHONS", "/usr/bin/python3").split(":")
JAVAS = os.environ.get("PERFBPFD_JAVAS", "java").split(":")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return tracebacks.build_library(tmp_path_factory.mktemp("tracebacks"))


@pytest.fixture(scope="module")
def classes(library):
    tracebacks.compile_java(library.parent)
    return library.parent


@pytest.fixture
def watch(engine, configure, library):
    return lambda process: engine.apply(configure(tracebacks.probe(library, f"only: {{pid: {process.pid}}}")))


@pytest.mark.parametrize("python", PYTHONS)
def test_python_has_its_own_frames_among_the_native_ones_after_it_has_ended(engine, watch, library, python):
    with held(python, tracebacks.SCRIPT, library) as process:
        watch(process)
        # `only` leaves out the hits of its fork.
        found = tracebacks.of_python(engine, process)[:-2]
    tracebacks.assert_same_and_whole(found)
    [relayed] = [hit.names for hit in found if hit.what == "relayed"]
    in_order = ["_start", "main (tracebacks/tracebacks.py)", "relay", "called_back (tracebacks/tracebacks.py)", "stamp"]
    assert [name for name in relayed if name in in_order] == in_order


@pytest.mark.parametrize("java", JAVAS)
def test_java_has_its_own_frames_while_it_is_compiled_and_compiled_again(engine, watch, library, classes, java):
    with held(java, "-Xbatch", "-cp", classes, "Tracebacks", library) as process:
        watch(process)
        found = tracebacks.of_java(engine, process)
    tracebacks.assert_same_and_whole(found)
    assert all(hit.names[-3:] == ["Tracebacks.stamp", "Java_Tracebacks_stamp", "stamp"] for hit in found)


@pytest.mark.parametrize("java", JAVAS)
def test_a_class_never_gets_the_hits_of_one_whose_memory_it_took(engine, watch, library, classes, java):
    with held(java, "-Xbatch", "-XX:+UseSerialGC", "-Xmx32m", "-cp", classes, "Generations", library, 40) as process:
        watch(process)
        for _ in range(2):
            process.lines_until("done")
            stacks = engine.profile("stamps").weights()
    assert sum(stacks.values()) == 2 * 41
    for (number,), frames in stacks:
        names = ";".join(frame.name for frame in frames)
        in_doubt = "[java: the code may have been replaced since the hit]" in names
        assert in_doubt or re.findall(r"Number(\d+)", names) == [f"{int(number):03}"] * 2, names
    # Nothing was freed around the last.
    assert all(frames[0].name != "[truncated]" for (number,), frames in stacks if number == "999")


def test_a_python_of_an_unknown_version_gets_a_reason_and_no_names(engine, watch, library, tmp_path):
    tag = re.compile(rb"(?<=cpython-3)\d\d(?=\0)")
    future = tmp_path / "python3"
    future.write_bytes(tag.sub(b"99", Path("/usr/bin/python3").read_bytes()))
    future.chmod(0o755)
    with held(future, "-Bc", f"import ctypes; ctypes.CDLL('{library}').stamp(1)") as process:
        watch(process)
        process.run()
    [(_, frames)] = engine.profile("stamps").weights()
    assert [frame.name for frame in frames if not frame.file] == ["[python: version 3.99 is not supported]"]


def test_ustack_has_python_frames(start, library):
    script = f"import ctypes\ndef ask(): ctypes.CDLL('{library}').stamp(1)\nask()"
    with held("/usr/bin/python3", "-c", script) as process:
        daemon = start(f'stamps: {{uprobe: "{library}:stamp", events: [ustack], only: {{pid: {process.pid}}}}}')
        process.run()
    [event] = daemon.events("stamps", 1)
    assert [name for name in event["ustack"] if name.endswith(")")] == ["ask (<string>)", "<module> (<string>)"]


@pytest.mark.parametrize("flags", [(), ("--perf-basic-prof", "--interpreted-frames-native-stack")])
def test_node_is_walked_and_either_named_or_told_which_flag_gives_names(
    engine, configure, tmp_path, flags, monkeypatch
):
    node = Path(shutil.which("node")).resolve()
    shared = re.search(r"/\S+/libnode\S+", subprocess.run(["ldd", node], capture_output=True, text=True).stdout)
    # Debian's has libuv as a library of its own.
    probed = "libuv.so.1" if shared else shutil.copy(node, tmp_path)
    monkeypatch.chdir(tmp_path)
    with held(node if shared else probed, *flags, "-e", NODE_SCRIPT) as process:
        process.lines_until("ready")
        engine.apply(configure(f'asks: {{uprobe: "{probed}:uv_uptime", profile: user, only: {{pid: {process.pid}}}}}'))
        process.lines_until("done")
        [(_, frames)] = engine.profile("asks").weights()
        Path(f"/tmp/perf-{process.pid}.map").unlink(missing_ok=True)
    names = ";".join(frame.name for frame in frames)
    assert re.match(
        r"_start;.*outer.*inner.*uv_uptime" if flags else r"_start;.*\[jit: run node with --perf-basic", names
    )


@pytest.mark.parametrize("python", PYTHONS)
def test_a_layout_has_the_offsets_of_pythons_own_headers(python, tmp_path):
    include = run(python, "-c", "import sysconfig; print(sysconfig.get_path('include'), end='')")
    folders = [f"-I{include}/{each}" for each in ("", "internal", "internal/mimalloc")]
    run("gcc", "-w", *folders, "-o", tmp_path / "layout", tracebacks.FOLDER / "layout.c")
    offsets = {name: int(number) for name, number in map(str.split, run(tmp_path / "layout").splitlines())}
    assert offsets in [{name: getattr(layout, name) for name in offsets} for layout in LAYOUTS]
