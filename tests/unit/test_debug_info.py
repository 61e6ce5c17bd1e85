"""What the unwinder takes from DWARF, and the bounds on that."""

import os
import random
import subprocess

import pytest

from perfbpfd.host import binaries
from perfbpfd.host.elf.image import Image
from perfbpfd.reading.stacks import allowances, debug_info, frames
from perfbpfd.reading.stacks.allowances import MemoryPool
from perfbpfd.reading.stacks.code import ElfCode
from tests.support.unwinding import look_up
from tests.support.workloads import SOURCES


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("debug") / "depths"
    subprocess.run(
        ["gcc", "-O2", "-g", "-fno-asynchronous-unwind-tables", SOURCES / "depths.c", "-o", path], check=True
    )
    return path


def read(path):
    """Its image, its symbols and its debug information."""
    image, [copy] = Image(os.open(path, os.O_RDONLY)), binaries.distinct([str(path)], ())
    return image, *debug_info.symbols_and_debug_info(image, copy, look_up)


def places_in_plain(symbols, info):
    [plain] = symbols.by_name["plain"]
    return [info.places_at(address) for address in range(plain.address, plain.address + plain.size)]


def test_lines_and_inlined_calls_are_those_of_addr2line(program):
    _, symbols, info = read(program)
    [plain] = symbols.by_name["plain"]
    found = places_in_plain(symbols, info)
    addresses = [hex(plain.address + n) for n in range(plain.size)]
    printed = subprocess.run(["addr2line", "-fie", program, *addresses], capture_output=True, text=True).stdout
    ours = [
        text for each in found for place in each for text in (place.function or "plain", f"{place.source}:{place.line}")
    ]
    assert ours == [line.split()[0] for line in printed.splitlines()] and "inner" in ours


def test_debug_frame_has_rules(program):
    _, symbols, info = read(program)
    assert info.rules.at(symbols.by_name["growing"][0].address, ())


def test_memory_that_one_file_has_taken_is_free_again_once_it_is_forgotten(program, monkeypatch):
    pool = MemoryPool(most=1 << 20, most_of_file=1 << 20)
    monkeypatch.setattr(debug_info, "_POOL", pool)
    first = read(program)
    assert all(places_in_plain(*first[1:]))
    pool.left = 0
    assert not any(places_in_plain(*read(program)[1:]))
    del first
    assert all(places_in_plain(*read(program)[1:]))


@pytest.mark.parametrize(("module", "bound"), [(debug_info, "_LARGEST_DWARF"), (allowances, "_MOST_SECONDS")])
def test_beyond_a_bound_there_are_only_symbols(program, monkeypatch, module, bound):
    monkeypatch.setattr(module, bound, 0)
    image, symbols, info = read(program)
    code, [plain] = ElfCode("depths", image, symbols, info), symbols.by_name["plain"]
    stacks = [code.named_rule(image.offset_of(plain.address + n))[0] for n in range(plain.size)]
    assert [(frame.name, frame.line) for frame in frames.frames_of(stacks).values()] == [("plain", 0)]


def test_damaged_debug_sections_raise_nothing(program, tmp_path):
    generator, image = random.Random(3), read(program)[0]
    headers = [each.header for name, each in image.sections.items() if name.startswith(".debug_")]
    for turn in range(40):
        content = bytearray(program.read_bytes())
        for header in generator.choices(headers, k=6):
            content[header.sh_offset + generator.randrange(header.sh_size)] = generator.randrange(256)
        (damaged := tmp_path / str(turn)).write_bytes(content)
        code = ElfCode("depths", *read(damaged))
        assert all(code.named_rule(image.offset_of(address))[0] for address in image.span(".text")[::7])
