"""The instructions on which a uprobe is known to work.

The kernel emulates the instruction under a breakpoint, or runs a copy of it in single steps. It rejects some, but says
so only if a process has the file mapped just then, and it runs others wrongly. The rules here follow
arch/x86/kernel/uprobes.c and arch/arm64/kernel/probes/decode-insn.c, and hold for every supported kernel.
"""

from __future__ import annotations

import re
from collections.abc import Callable

LONGEST_INSTRUCTION = 15

# The prefixes that the kernel accepts, then REX, then the opcode. `lock` and most segments are not among them.
_X86_START = re.compile(rb"([\x64\x65\x66\xf2\xf3]*)([\x40-\x4f]?)(\x0f?.)(.?)", re.DOTALL)
_X86_REJECTED = bytes.fromhex(
    "06 07 0e 16 17 1e 1f 27 2f 37 3f 60 61 6c 6d 6e 6f 82 9a cc cd ce cf d4 d5 d6 e4 e5 e6 e7 ea ec ed ee ef"
    "f1 f4 fa fb 26 2e 36 3e f0"
)
# VEX, EVEX and XOP, whose opcodes older kernels take for jumps and returns; 32-bit addresses, which the kernel does
# not rewrite; pushf and popf, which would see its single step; loads of segments; and far returns.
_X86_RUN_WRONGLY = bytes.fromhex("c4 c5 62 8f 67 9c 9d 8e ca cb 64 65 66 f2 f3") + bytes(range(0x40, 0x50))
# After 0f: system instructions, system calls and ud2.
_X86_SYSTEM = bytes.fromhex("00 01 05 06 07 08 09 0b 0f 30 34 35 37 78 79 ae b9 ff")
# With `rep`, a single step does one round of these, and each round would count as a hit.
_X86_STRING_OPERATIONS = bytes.fromhex("a4 a5 a6 a7 aa ab ac ad ae af")
_X86_JUMPS = re.compile(rb"[\x70-\x7f\xe8\xe9\xeb]|\x0f[\x80-\x8f]")
_FAR_CALL, _FAR_JUMP = 3, 5


def _works_on_x86(code: bytes) -> bool:
    found = _X86_START.match(code)
    if not found:
        return False
    prefixes, rex, opcode, operand = found.groups()
    if _X86_JUMPS.fullmatch(opcode):
        return b"\x66" not in prefixes
    if len(opcode) == 2:
        return opcode[1] not in _X86_SYSTEM
    if opcode in _X86_STRING_OPERATIONS:
        return b"\xf2" not in prefixes and b"\xf3" not in prefixes
    if opcode == b"\x90":
        # With REX it is an exchange, which the kernel takes for a nop.
        return not rex
    if opcode == b"\xff":
        return bool(operand) and (operand[0] >> 3) & 7 not in (_FAR_CALL, _FAR_JUMP)
    begins_or_aborts_transaction = opcode in b"\xc6\xc7" and operand == b"\xf8"
    return not begins_or_aborts_transaction and opcode not in _X86_REJECTED + _X86_RUN_WRONGLY


# Each is a mask, and the value of those bits.
_ARM_BRANCH_OR_SYSTEM = (0x1C000000, 0x14000000)
_ARM_EMULATED_OR_STEPPED = (
    (0x7C000000, 0x14000000),  # b and bl
    (0x7C000000, 0x34000000),  # cbz, cbnz, tbz and tbnz
    (0xFF000010, 0x54000000),  # b.cond
    (0xFFFFFC1F, 0xD61F0000),  # br
    (0xFFFFFC1F, 0xD63F0000),  # blr
    (0xFFFFFC1F, 0xD65F0000),  # ret
    (0xFFFFFFFF, 0xD503201F),  # nop
    (0xFFFFFF3F, 0xD503241F),  # bti
    (0xFFFFFFBF, 0xD503233F),  # paciasp and pacibsp
    (0xFFFFFFE0, 0xD53BD040),  # mrs of the thread pointer
)
_ARM_REJECTED_OR_RUN_WRONGLY = (
    (0x3B000000, 0x18000000),  # loads of a literal
    (0x3F800000, 0x08000000),  # exclusive loads and stores
    (0x3B200C00, 0x19000400),  # the steps of a copy or a fill of memory
    (0xFFFF0000, 0x00000000),  # udf
)


def _works_on_arm(code: bytes) -> bool:
    word = int.from_bytes(code[:4], "little")

    def is_one_of(*patterns: tuple[int, int]) -> bool:
        return any(word & mask == value for mask, value in patterns)

    if is_one_of(_ARM_BRANCH_OR_SYSTEM):
        return is_one_of(*_ARM_EMULATED_OR_STEPPED)
    return not is_one_of(*_ARM_REJECTED_OR_RUN_WRONGLY)


# For each machine: whether a breakpoint works on the instruction at the start of some code.
TAKES_BREAKPOINT: dict[str, Callable[[bytes], bool]] = {"x86_64": _works_on_x86, "aarch64": _works_on_arm}
