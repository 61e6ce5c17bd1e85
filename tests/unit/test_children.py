"""The class that runs child processes, and the codec of their messages."""

from __future__ import annotations

import enum
import json
import os
import signal
import sys
import threading
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfbpfd.base.children import codec
from perfbpfd.base.children.codec import Descriptor
from perfbpfd.base.children.process import Child, ChildEnded, Ending, python_command
from perfbpfd.base.errors import Stopped


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Text(NamedTuple):
    text: str


class File(NamedTuple):
    fd: Descriptor


@dataclass
class Tree:
    number: int
    flag: bool
    content: bytes
    colour: Colour
    table: dict[tuple[str, int], bytes]
    members: frozenset[int] | None
    texts: tuple[Text, ...]
    inner: Tree | None


def trees(inner):
    table = st.dictionaries(st.tuples(st.text(), st.integers()), st.binary())
    members, texts = st.none() | st.frozensets(st.integers()), st.lists(st.builds(Text, st.text())).map(tuple)
    return st.builds(
        Tree, st.integers(), st.booleans(), st.binary(), st.sampled_from(Colour), table, members, texts, inner
    )


TREES = trees(st.none() | trees(st.none()))
JUNK = st.sampled_from([None, True, -1, 1, 1 << 70, 1.5, "", "RED", "Tree", [], [[]], {}, ["Text", ["a"]]])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(TREES)
def test_a_message_comes_back_as_it_was(tree):
    assert codec.decode(Tree | Text, *codec.encode(tree)) == tree


@settings(derandomize=True, max_examples=150, deadline=None)
@given(TREES, st.data())
def test_a_damaged_message_is_refused_or_has_the_declared_types(tree, data):
    text, content, _ = codec.encode(tree)
    plain = part = json.loads(text)
    while True:
        index = data.draw(st.integers(0, len(part) - 1))
        if not (isinstance(part[index], list) and part[index] and data.draw(st.integers(0, 4))):
            break
        part = part[index]
    part[index] = data.draw(JUNK)
    try:
        found = codec.decode(Tree, json.dumps(plain).encode(), content)
    except ValueError:
        return
    while found is not None:
        assert list(map(type, (found, found.number, found.flag, found.colour))) == [Tree, int, bool, Colour]
        assert all(list(map(type, (*key, value))) == [str, int, bytes] for key, value in found.table.items())
        assert all(type(each) is int for each in found.members or ())
        assert all(type(each.text) is str for each in found.texts)
        found = found.inner


@pytest.mark.parametrize("text", [b"", b"\xff", b"[" * 100_000, b'["Text",["a"]]', b'["File",[0]]'], ids=range(5))
def test_what_is_no_expected_message_is_refused(text):
    with pytest.raises(ValueError):
        codec.decode(File, text, b"")


PRELUDE = """
import os, signal, time
from typing import NamedTuple
from perfbpfd.base.children.codec import Descriptor
from perfbpfd.base.children.connection import HEADER, Connection
Text, File = NamedTuple("Text", [("text", str)]), NamedTuple("File", [("fd", Descriptor)])
daemon = Connection()
"""


@pytest.fixture
def start():
    started = []

    def start(statements, patience=60, **options):
        started.append(Child(python_command(f"exec({PRELUDE + statements!r})"), patience=patience, **options))
        return started[-1]

    yield start
    for child in started:
        child.close()
        assert child.process.returncode is not None


def test_a_child_gets_descriptors_and_large_messages(start, tmp_path):
    (tmp_path / "file").write_text("content")
    child = start("daemon.send(Text(os.read(daemon.receive(File).fd, 99).decode() + daemon.receive(Text).text))")
    with open(tmp_path / "file") as file:
        child.send(File(Descriptor(file.fileno())))
    child.send(Text("x" * 3_000_000))
    assert os.getsid(child.process.pid) == child.process.pid
    assert child.receive(Text) == Text("content" + "x" * 3_000_000)


@pytest.mark.parametrize(
    ("statements", "how", "text"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", Ending.KILLED, "was killed by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", Ending.CRASHED, "was killed by SIGSEGV"),
        ("signal.setitimer(signal.ITIMER_PROF, 0.01)\nwhile True: pass", Ending.OUT_OF_CPU_TIME, "ran out of CPU"),
        ("os._exit(7)", Ending.EXITED, "ended with status 7"),
        ("daemon.send(Text('x' * 2000)); time.sleep(99)", Ending.CRASHED, "more than 1000 bytes"),
        ("daemon.send(File(Descriptor(2))); time.sleep(99)", Ending.CRASHED, "no message"),
    ],
)
def test_the_end_of_a_child_is_diagnosed(start, statements, how, text):
    child = start(f"os.write(2, b'last words')\n{statements}", most_bytes=1000)
    for _ in range(2):
        with pytest.raises(ChildEnded, match=text) as caught:
            child.receive(Text | File)
        assert caught.value.how is how
    assert child.stderr == b"last words"


@pytest.mark.parametrize(
    "wait", [lambda child: child.listen(Text), lambda child: child.send(Text("x" * 3_000_000))], ids=["half", "send"]
)
def test_a_child_that_stalls_within_a_message_is_killed(start, wait):
    child = start("os.write(1, HEADER.pack(9999, 0))\nwhile os.write(1, b' '): time.sleep(0.05)", patience=0.3)
    with pytest.raises(ChildEnded) as caught:
        wait(child)
    assert caught.value.how is Ending.STALLED
    assert child.process.wait(30) == -signal.SIGKILL


def test_a_wait_can_be_cancelled(start):
    cancelled = threading.Event()
    child = start("os.write(2, b'up'); time.sleep(99)", cancelled=cancelled, on_stderr=lambda _: cancelled.set())
    with pytest.raises(Stopped):
        child.receive(Text)
    assert child.process.wait(30) == -signal.SIGKILL


def test_a_child_without_messages_is_run_to_its_end():
    script = "import sys; text = sys.stdin.read(); print(len(text)); sys.stderr.write(text); sys.exit(3)"
    child = Child([sys.executable, "-c", script], patience=60)
    output, ended = child.run(b"x" * 1_000_000)
    child.close()
    assert (output, ended.status, len(child.stderr)) == (b"1000000\n", 3, 1_000_000)


def test_a_child_that_only_waits_for_a_cpu_has_not_stalled(start):
    """It yields to loops of its own, since the kernel may share a CPU out by sessions first."""
    statements = f"""
import os
os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
if os.fork() and os.fork() and os.fork():
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
while True: pass
"""
    starved = start(statements, patience=2, most_idle_seconds=0.4)
    with pytest.raises(ChildEnded, match="did not answer within"):
        starved.run(b"")
