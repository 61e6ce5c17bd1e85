"""Maps and programs as the kernel itself reports them, and commands on a host that hides its symbols."""

import json
from dataclasses import replace

import pytest

from perfbpfd.base.memfd import create_memfd
from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import Instruction
from perfbpfd.kernel.program_info import program_info
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.inventory.programs import describe
from tests.support.daemon import cli, sh
from tests.support.kernel import without_symbols

SPEC = bpf.MapSpec("test", bpf.MAP_HASH, key_size=4, value_size=8, entries=10_000)
RETURN_SEVEN = bytes(Instruction(code=0xB7, dst_reg=0, imm=7)) + bytes(Instruction(code=0x95))


@pytest.fixture
def table():
    made = bpf.Map.create(SPEC, cpus=1)
    with made.handle:
        yield made


def test_a_map_has_the_kernels_id_and_gives_back_what_was_put_in(table):
    shown = json.loads(sh(f"bpftool --json map show id {table.id}"))
    assert (shown["name"], shown["max_entries"]) == ("test", 10_000)
    content = {n.to_bytes(4, "little"): (n * n).to_bytes(8, "little") for n in range(9000)}
    for key, value in content.items():
        table.update(key, value)
    assert sorted(table.items()) == sorted(content.items())
    assert (table.delete(bytes(4)), table.delete(bytes(4)), table.lookup(bytes(4))) == (True, False, None)


def test_only_a_map_of_the_same_shape_fits(table):
    assert table.fits()
    assert not bpf.Map(replace(SPEC, entries=1), table.handle, cpus=1).fits()
    with Handle(create_memfd("test")) as file:
        assert not bpf.Map(SPEC, file, cpus=1).fits()
    with bpf.load_program(bpf.PROG_RAW_TRACEPOINT, RETURN_SEVEN, "seven") as program:
        assert not bpf.Map(SPEC, program, cpus=1).fits()


def test_a_program_is_described_as_bpftool_does():
    with bpf.load_program(bpf.PROG_RAW_TRACEPOINT, RETURN_SEVEN, "seven") as program:
        assert bpf.run_once(program, bytes(8)) == 7
        ours = describe(program_info(program).id)
        shown = json.loads(sh(f"bpftool --json prog show id {ours.id}"))
    assert (ours.name, ours.type, ours.tag) == (shown["name"], shown["type"], shown["tag"])
    if shown["jited"]:
        assert [(each.name, each.size) for each in ours.subprograms] == [
            (f"bpf_prog_{ours.tag}_seven", shown["bytes_jited"])
        ]


@pytest.mark.parametrize("command", [("list", "kprobe:vfs_read"), ("programs",)])
def test_unreadable_symbols_are_reported_with_a_remedy(tmp_path, command):
    done = cli(*command, prefix=without_symbols(tmp_path))
    said = done.stdout + done.stderr
    assert "cannot read /proc/kallsyms" in said and "let perfbpfd read it" in said
    assert "Traceback" not in said


def test_a_map_is_empty_unless_it_has_a_key(table):
    assert table.is_empty()
    table.update(bytes(4), bytes(8))
    assert not table.is_empty()
    table.delete(bytes(4))
    assert table.is_empty()
