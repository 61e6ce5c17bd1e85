"""Serving a profile in bounded memory: what trimming keeps, and what requests may hold."""

import contextlib
import gzip
import json
import random
import re
import threading
import tracemalloc
from collections import Counter

import pytest

from perfbpfd.outputs.export import call_tree, profile_formats
from perfbpfd.outputs.export.profile import KERNEL_FILE, MERGED, OVERFLOW, Frame
from perfbpfd.outputs.export.profile_formats import FORMATS
from perfbpfd.outputs.export.trimming import Size, Trimmed
from perfbpfd.outputs.serve import profile_source
from perfbpfd.outputs.serve.front.bodies import PIECE_BYTES, inflated
from perfbpfd.outputs.serve.profile_source import ProfileSource
from perfbpfd.outputs.serve.profiles import profile_response
from tests.support.profiles import parse_folded
from tests.support.stack_tables import FilledTable, profile_of

AMPLE = 10**9


def served(name, profile):
    return gzip.decompress(FORMATS[name].encode(FORMATS[name].tree(profile)).gzipped).decode()


def boxes_of(page):
    """Each box's weight, by the names and kinds on the path to it."""
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    paths = []
    for parent, name, _ in data["boxes"]:
        paths.append((*paths[parent], ":".join(data["names"][name])) if parent >= 0 else ())
    assert len(set(paths)) == len(paths)
    return {path: weight for path, (_, _, weight) in zip(paths, data["boxes"], strict=True)}


def random_stacks(numbers):
    """Some are prefixes of others, and some share more frames than are sorted at once."""
    counted = Counter()
    for _ in range(numbers.randrange(1, 30)):
        trunk = (Frame("trunk"),) * numbers.choice([0, 1, 63, 64, 130])
        crown = tuple(Frame(numbers.choice("ab"), line=numbers.randrange(2)) for _ in range(numbers.randrange(1, 4)))
        counted[numbers.choice([(), ("x",), ("y",)]), trunk + crown] += numbers.randrange(1, 50)
    return counted


def inclusive(weights):
    """The weight of each node of the call tree."""
    nodes = Counter()
    for (labels, frames), weight in weights.items():
        for depth in range(1, len(frames) + 1):
            nodes[labels, frames[:depth]] += weight
    return nodes


def test_trimming_keeps_the_total_and_the_exact_weight_of_each_node_that_stays():
    numbers = random.Random(27)
    for _ in range(40):
        counted = random_stacks(numbers)
        tree, whole = FORMATS["pprof"].tree(profile_of(counted)), inclusive(counted)
        untouched = Trimmed(tree, Size(AMPLE, AMPLE, AMPLE, AMPLE), AMPLE)
        assert untouched.profile().weights() == Trimmed(tree, untouched.size, AMPLE).profile().weights() == counted
        limit = Size(numbers.randrange(1, 20), numbers.randrange(1, 900), numbers.randrange(1, 400), AMPLE)
        most_frames = numbers.choice([2, 65, AMPLE])
        weights = Trimmed(tree, limit, most_frames).profile().weights()
        assert sum(weights.values()) == counted.total()
        assert all(whole[node] == weight for node, weight in inclusive(weights).items() if node[1][-1] != MERGED)
        assert all(counted[stack] == weight for stack, weight in weights.items() if stack[1][-1] != MERGED)
        depths = [len(frames) for _, frames in weights]
        assert len(depths) <= limit.stacks and sum(depths) <= limit.frames and max(depths) <= most_frames
        assert len(inclusive(weights)) <= limit.boxes


def test_the_lightest_branches_are_merged_first():
    paths = {"ma": 1, "mb": 9, "mcx": 3, "mcy": 4, "md": 2}
    counted = {((), tuple(map(Frame, path))): weight for path, weight in paths.items()}
    trimmed = Trimmed(FORMATS["folded"].tree(profile_of(counted)), Size(3, AMPLE, AMPLE, AMPLE), AMPLE).profile()
    assert b"".join(FORMATS["folded"].write(trimmed)) == b"m;[merged] 3\nm;b 9\nm;c;[merged] 7\n"
    with pytest.raises(ValueError, match="trimmed"):
        trimmed.since(trimmed)


def test_stacks_beyond_the_most_that_are_served_go_to_the_overflow(monkeypatch):
    monkeypatch.setattr(call_tree, "MOST_STACKS", 2)
    counted = {((), (Frame("light"),)): 1, ((), (Frame("heavy"),)): 9, OVERFLOW: 5}
    assert served("folded", profile_of(counted)) == "[overflow] 6\nheavy 9\n"


def test_folded_text_and_the_flame_graph_merge_lines():
    first, second = (Frame("f", source="a.py", line=line) for line in (1, 2))
    read = Frame("read", KERNEL_FILE)
    profile = profile_of(
        {(("x",), (first, read)): 1, (("x",), (second, read)): 2, (("x",), (second,)): 4, (("y",), (first,)): 8}
    )
    assert served("folded", profile) == "f 12\nf;read 3\n"
    assert boxes_of(served("html", profile)) == {
        (): 15,
        ("unit=x:label",): 7,
        ("unit=x:label", "f:user"): 7,
        ("unit=x:label", "f:user", "read:kernel"): 3,
        ("unit=y:label",): 8,
        ("unit=y:label", "f:user"): 8,
    }


def test_a_body_that_does_not_compress_is_trimmed_until_it_fits(monkeypatch):
    monkeypatch.setattr(profile_formats, "MOST_GZIP_BYTES", 5000)
    numbers, folded = random.Random(1), FORMATS["folded"]
    trunk, leaves = (Frame("trunk"),) * 500, [Frame(numbers.randbytes(100).hex()) for _ in range(200)]
    profile = profile_of({((), (*trunk, leaf)): 1 for leaf in leaves})
    body = folded.encode(folded.tree(profile)).gzipped
    stacks = parse_folded(gzip.decompress(body).decode())
    assert 3000 < len(body) <= 5000 and sum(stacks.values()) == 200
    assert ("trunk",) * 500 + ("[merged]",) in stacks


@pytest.mark.parametrize("name", ["pprof", "folded", "html"])
def test_deep_stacks_are_never_all_unpacked_at_once(name, monkeypatch):
    monkeypatch.setattr(call_tree, "_FRAMES_AT_ONCE", 5000)
    filled, trunk, stack_count = FilledTable(max_stacks=1000), [Frame("a_long_name" * 3)] * 1000, 150
    for number in range(stack_count):
        filled.add([*trunk, Frame(str(number))])
    tracemalloc.start()
    try:
        response = profile_response(
            ProfileSource(lambda *_: filled.profile()), threading.Event(), "p", f"format={name}"
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status == 200 and peak < 8 * len(trunk) * stack_count


def test_the_front_inflates_a_body_piece_by_piece():
    plain = b"a;b;c 1\n" * 100_000
    body = gzip.compress(plain)
    pieces = list(inflated([body[:5], body[5:700], body[700:]]))
    assert b"".join(pieces) == plain and max(map(len, pieces)) <= PIECE_BYTES


def test_windows_on_a_large_profile_are_limited_and_give_their_room_back(monkeypatch):
    monkeypatch.setattr(profile_source, "MOST_STACKS_IN_WINDOWS", 1)
    source = ProfileSource(lambda *_: profile_of({((), (Frame("a"),)): 1, ((), (Frame("b"),)): 1}))

    def status(*seconds, name="folded"):
        return profile_response(source, threading.Event(), "p", "&seconds=".join((f"format={name}", *seconds))).status

    with contextlib.ExitStack() as others:
        source.begin_window(others.enter_context(source.request("p")))
        assert [status("0.001"), status()] == [429, 200]
    assert [status("0.001"), status("0.001", name="pyroscope"), status(name="pyroscope")] == [200, 200, 400]
