"""The names of a file's stubs, against those that objdump gives."""

import os
import random
import re
import subprocess

import pytest

from perfbpfd.host.elf import stubs
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import Symbols


@pytest.mark.parametrize("options", [(), ("-Wl,-z,ibtplt",), ("-fuse-ld=lld",)])
def test_each_stub_has_the_name_that_objdump_gives(tmp_path, options):
    program, source = tmp_path / "program", "int getpid(), getuid(); int main() { return getpid() + getuid(); }"
    subprocess.run(["gcc", *options, "-xc", "-", "-o", program], input=source, text=True, check=True)
    listing = subprocess.check_output(["objdump", "-d", program], text=True)
    theirs = {int(address, 16): name for address, name in re.findall(r"(?m)^(\w+) <(\w+)@plt>:", listing)}
    image = Image(os.open(program, os.O_RDONLY))
    assert {"getpid", "getuid"} <= set(theirs.values())
    assert {address: name for address, _, name in stubs.stub_names(image, Symbols(image, None))} == theirs


def test_an_arm64_stub_leads_to_its_slot_from_any_address():
    chance = random.Random(25)
    for _ in range(500):
        address, slot = 4 * chance.randrange(1 << 29), 8 * chance.randrange(1 << 28)
        pages = (slot >> 12) - (address >> 12)
        adrp = 0x90000010 | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        ldr = 0xF9400211 | (slot & 0xFFF) // 8 << 10
        assert stubs._arm_slot(address, adrp.to_bytes(4, "little") + ldr.to_bytes(4, "little")) == slot
        assert stubs._arm_slot(address, chance.randbytes(chance.randrange(17))) is None
