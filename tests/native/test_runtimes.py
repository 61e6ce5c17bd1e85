"""Frames of Python and Java, against the tracebacks that programs print themselves.

PERFBPFD_PYTHONS and PERFBPFD_JAVAS name other programs than the distribution's, with colons between them.
"""

import os

import pytest

from tests.support import tracebacks
from tests.support.profiles import held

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
