"""The runtimes' formats, against what Python says of its own code, and against encoders."""

import dis
import os
import random
import sys
import types

import pytest

from perfbpfd.reading.stacks import perf_map
from perfbpfd.reading.stacks.perf_map import PerfMap
from perfbpfd.reading.stacks.runtimes.cpython.lines import lines_past_first
from perfbpfd.reading.stacks.runtimes.hotspot.streams import Stream, line_starts


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def test_lines_are_those_that_python_gives_for_a_whole_module():
    with open(dis.__file__) as source:
        module = compile(source.read(), "dis", "exec")
    for code in code_objects(module):
        for start, _, line in code.co_lines():
            past = lines_past_first(sys.version_info.minor, code.co_linetable, start)
            assert past == (None if line is None else line - code.co_firstlineno)


@pytest.mark.parametrize("version", [9, 10, 11])
def test_any_bytes_give_a_line_or_none(version):
    chance = random.Random(version)
    for _ in range(500):
        line = lines_past_first(version, chance.randbytes(chance.randrange(40)), chance.randrange(-2, 200))
        assert line is None or abs(line) < 1 << 48


def encoded(number, version):
    """As HotSpot writes a number."""
    least, content = int(version >= 20), bytearray()
    low = 192 - least
    while number >= low and len(content) < 4:
        number -= low
        content.append(192 + number % 64)
        number //= 64
    return bytes([*content, number + least])


@pytest.mark.parametrize("version", [17, 21])
def test_a_table_of_java_lines_reads_back(version):
    chance = random.Random(version)
    for _ in range(200):
        table, wanted, bytecode, line = b"", [], 0, 0
        for _ in range(chance.randrange(20)):
            bytecodes, lines = (
                chance.randrange(1, chance.choice([4, 31, 5000])),
                chance.randrange(-1, 9) ** chance.choice([1, 7]),
            )
            bytecode, line = bytecode + bytecodes, line + lines
            wanted.append((bytecode, line))
            if bytecodes < 31 and 0 <= lines < 8:
                table += bytes([bytecodes << 3 | lines])
            else:
                table += b"\xff" + b"".join(
                    encoded(2 * each if each >= 0 else -2 * each - 1, version) for each in (bytecodes, lines)
                )
        assert line_starts(Stream(table + b"\0", version)) == wanted


def test_a_perf_map_in_any_order_and_in_pieces_gives_the_lines_at_an_address(tmp_path):
    chance, path = random.Random(1), tmp_path / "map"
    functions = [(chance.randrange(1 << 22), chance.choice([1, 40, 3000, 1 << 20]), f"f {n}") for n in range(300)]
    text = "".join(f"{start:x} {size:x} {name}\nno line\n" for start, size, name in functions).encode()
    with path.open("w+b", buffering=0) as file:
        index = PerfMap(file.fileno(), 0)
        while file.tell() < len(text):
            file.write(text[file.tell() :][: chance.randrange(1, 200)])
            assert not index.is_rewritten() and index.read_up_to(file.tell())
        for address in (start + chance.randrange(-1, size + 1) for start, size, _ in functions):
            names = [index.name(line) for line in index.lines_touching(address, address + 1)]
            assert names == [name for start, size, name in functions if start <= address < start + size]
        os.pwrite(file.fileno(), b"f", 0)
        assert index.is_rewritten()


def test_the_end_of_a_perf_map_never_begins_with_a_part_of_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(perf_map, "MOST_BYTES", 20)
    (tmp_path / "map").write_bytes(b"7f1000 10 far\n2000 10 near\n")
    with open(tmp_path / "map", "rb") as file:
        assert not PerfMap(file.fileno(), 0).read_up_to(27)
        index = PerfMap(file.fileno(), 2 + 5)
        index.read_up_to(27)
        assert [index.name(line) for line in index.lines_touching(0, 0x3000)] == ["near"]
        monkeypatch.undo()
        index = PerfMap(file.fileno(), 2)
        assert index.read_up_to(27) and not index.lines_touching(0x1000, 0x1001)
