"""Comparing a profile's frames with the tracebacks that a program in tests/workloads/tracebacks prints itself."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.daemon import PATIENCE
from tests.support.workloads import SOURCES, build

FOLDER = SOURCES / "tracebacks"
SCRIPT = FOLDER / "tracebacks.py"


class Hit(NamedTuple):
    """The name, line and Python file of each of the runtime's own frames, from the root; and all frames' names."""

    what: str
    printed: list
    profiled: list
    names: list


def build_library(folder):
    """A private copy, on which no other test has a probe."""
    return Path(shutil.copy(build("stamp"), folder / "libstamp.so"))


def probe(library, only=""):
    return f'stamps: {{uprobe: "{library}:stamp", labels: {{number: arg0}}, profile: user, {only}}}'


def hits(printed, profile, is_own):
    """`is_own` tells a frame of the runtime's. A hit without a stack has no frames."""
    stacks = dict(profile.weights().keys())
    found = []
    for line in map(json.loads, printed):
        frames = stacks.get((str(line["number"]),), ())
        own = [
            (frame.name.partition(" (")[0], frame.line, frame.source if is_own is is_of_python else "")
            for frame in frames
            if is_own(frame)
        ]
        expected = [(name, number, source) for name, source, number in line["frames"]]
        found.append(Hit(line["what"], expected, own, [frame.name for frame in frames]))
    return found


def is_of_python(frame):
    return not frame.file and frame.name.endswith(")")


def is_of_java(frame):
    """A traceback that is taken before the hit lacks the native method."""
    return not frame.file and not frame.name.startswith("[") and frame.name != "Tracebacks.stamp"


def of_python(engine, process):
    """Runs a held interpreter to its end, and only then looks."""
    return hits(process.run().splitlines(), engine.profile("stamps"), is_of_python)


def compile_java(folder):
    subprocess.run(["javac", "--release", "11", "-d", folder, *FOLDER.glob("*.java")], check=True, timeout=PATIENCE)


def of_java(engine, process):
    return hits(process.lines_until("done"), engine.profile("stamps"), is_of_java)


def assert_same_and_whole(found):
    assert len(found) > 20
    for hit in found:
        assert hit.profiled == hit.printed, f"{hit.what}: {hit.names}"
        assert not [name for name in hit.names if name.startswith("[")], hit.names
