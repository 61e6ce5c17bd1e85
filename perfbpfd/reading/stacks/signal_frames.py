"""The code that a signal handler returns to, where that has no rule: musl's, and that of arm64's vDSO."""

from __future__ import annotations

from perfbpfd.host.elf.libdw import Expression, Rule
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import dwarf
from perfbpfd.reading.stacks.rules import NUMBERING

# The system call rt_sigreturn, its usual name, and the distance of the saved registers from the stack pointer.
INSTRUCTIONS, NAME, _REGISTERS_AT = {
    "x86_64": (bytes.fromhex("48c7c00f000000 0f05"), "__restore_rt", 40),
    "aarch64": (bytes.fromhex("681180d2 010000d4"), "__kernel_rt_sigreturn", 312),
}[MACHINE]
# The order of the kernel's struct sigcontext.
_SAVED = {
    "x86_64": (*(f"r{n}" for n in range(8, 16)), "di", "si", "bp", "bx", "dx", "ax", "cx", "sp", "ip"),
    "aarch64": (*(f"x{n}" for n in range(31)), "sp", "ip"),
}[MACHINE]


def _saved(name: str) -> Expression:
    return dwarf.register_plus(NUMBERING.stack_pointer, _REGISTERS_AT + WORD * _SAVED.index(name))


RULE = Rule(
    (*_saved("sp"), (dwarf.DEREF, 0, 0)),
    _saved("ip"),
    {number: _saved(name) for number, name in enumerate(NUMBERING.names) if name != "sp"},
    is_signal=True,
)
