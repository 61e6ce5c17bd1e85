"""Decoding instructions with each release of capstone."""

import runpy

import capstone
import pytest

from perfbpfd.host.elf import instructions

# What capstone has called arm64, before its release 6 and since. The number is the same.
ARM64_NAMES, ARM64_NUMBER = ("CS_ARCH_ARM64", "CS_ARCH_AARCH64"), 1


@pytest.mark.parametrize("name", ARM64_NAMES)
def test_both_machines_are_decoded_whatever_capstone_calls_arm64(name, monkeypatch):
    for each in ARM64_NAMES:
        monkeypatch.delattr(capstone, each, raising=False)
    monkeypatch.setattr(capstone, name, ARM64_NUMBER, raising=False)
    machines = runpy.run_path(instructions.__file__)["MACHINES"]
    for machine, call in (("x86_64", "e803000000"), ("aarch64", "02000094")):
        [decoded] = machines[machine].decode(bytes.fromhex(call), 0x1000)
        assert (machines[machine].kind(decoded).name, decoded.target) == ("CALL", 0x1008)
