"""The table of a profile's user stacks: the room that lines take, and the notes that `status` shows."""

import argparse
import json
from types import SimpleNamespace

from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import ProbeState, Reason
from perfbpfd.outputs.cli import status
from perfbpfd.outputs.export import family
from perfbpfd.outputs.export.page import status_page
from perfbpfd.outputs.export.profile import KERNEL_FILE, LOST, OVERFLOW, TRUNCATED, Frame
from perfbpfd.outputs.export.snapshot import ProbeStatus, Snapshot
from perfbpfd.outputs.export.summary import summarize
from perfbpfd.probes.config.load import load_text
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.profile import ProfileReading, StackTable
from tests.support.stack_tables import FilledTable


def at(name, line):
    return Frame("main"), Frame(name, source="a.py", line=line)


def weights(filled):
    """By the leaf's name and line."""
    return {(frames[-1].name, frames[-1].line): weight for (_, frames), weight in filled.profile().weights().items()}


def test_lines_go_at_half_and_take_no_room_from_functions():
    filled = FilledTable(max_stacks=4)
    for line in 1, 2, 3, 4, 1:
        filled.add(at("a", line))
    for name in "bcde":
        filled.add(at(name, 7))
    filled.add(at("b", 8))
    without_lines = {("a", 0): 2, ("b", 0): 2, ("c", 0): 1, ("d", 0): 1}
    assert weights(filled) == {("a", 1): 2, ("a", 2): 1, **without_lines, ("[overflow]", 0): 1}


def test_a_frame_whose_line_is_unknown_takes_no_second_place():
    filled = FilledTable(max_stacks=2)
    for name, line in ("first", 1), ("a", 5), ("a", 0):
        filled.add(at(name, line))
    assert weights(filled) == {("first", 1): 1, ("a", 0): 2}


def test_idle_stacks_give_back_their_room_with_lines_or_without():
    filled = FilledTable(max_stacks=2)
    for name in "ab":
        filled.add(at(name, 1))
    earlier = filled.profile()
    for name in "def":
        filled.add(at(name, 1), now=1000)
    assert weights(filled) == {("d", 1): 1, ("e", 0): 1, ("[overflow]", 0): 3}
    assert filled.profile().since(earlier).weights()[OVERFLOW] == 1
    assert {frames[-1].name for _, frames in earlier.weights()} == set("ab"), "a profile outlasts its stacks"


def test_a_window_on_the_stacks_that_the_kernel_counts():
    [spec] = load_text("probes: {p: {perf_event: cpu-clock, labels: [comm], profile: kernel}}").probes
    series = [("a", "f", "g;h;;"), ("a", "", ";"), ("a", "f", ""), ("b", "f", ""), (family.OVERFLOW,) * 3]

    def profile(*counts):
        reading = ProfileReading(spec, (SimpleNamespace(series=series, columns=[counts]),), StackTable(), 1.0)
        return reading.profile(HostNames(Clock()))

    window = profile(11, 12, 13, 14, 15).since(profile(10, 10, 10, 10, 10))
    in_kernel = tuple(Frame(name, KERNEL_FILE) for name in "hgf")
    assert window.weights() == {(("a",), in_kernel): 1, (("a",), (Frame("[user]"),)): 2, LOST: 7, OVERFLOW: 5}
    assert window.cpu_period == 10**9 // 99


def test_notes_are_those_of_the_stacks_that_are_held():
    filled = FilledTable(max_stacks=2)
    filled.add([TRUNCATED, Frame("[jit: use a flag]"), Frame("[in: a file]", "/bin/x"), Frame("[no reason]")])
    filled.add([Frame("[jit: use a flag]"), Frame("[java: it was replaced]")])
    filled.add([Frame("[python: in the overflow]")])
    assert filled.table.notes == ("java: it was replaced", "jit: use a flag")
    filled.add([Frame("[python: too old]")], now=1000)
    assert filled.table.notes == ("python: too old",)


def test_a_program_cannot_flood_the_notes():
    filled = FilledTable(max_stacks=1)
    filled.add([Frame(f"[jit: {number} {'x' * 1000}]") for number in range(100)])
    assert [len(note) for note in filled.table.notes] == [300] * 16


def test_notes_are_shown_escaped(monkeypatch, capsys):
    probe = ProbeStatus("p", "", "", ProbeState.ATTACHED, Reason.NONE, "", profile_notes=("jit: <b>\x1b[2J",))
    snapshot = Snapshot(0.0, True, (probe,), ())
    assert rb"in the profile: jit: &lt;b&gt;\x1b[2J" in status_page(snapshot)
    monkeypatch.setattr(status, "ask_once", lambda *_: json.loads(json.dumps(summarize(snapshot))))
    status.main(argparse.Namespace(control="", json=False))
    assert r"in the profile: jit: <b>\x1b[2J" in capsys.readouterr().out
