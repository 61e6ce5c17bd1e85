"""The names of the stubs through which a file calls a library.

Linkers write them in a few fixed forms, so the unwinder can read them without the memory that a disassembler takes.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from perfbpfd.host.elf.image import STUBS, Image
from perfbpfd.host.elf.symbols import Symbols

_USUAL_SIZE = 16
# Perhaps endbr64, mold's load of an index, and the prefix bnd; and then a jump through a word at a distance.
_X86_STUB = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?(?:\x41\xbb.{4})?\xf2?\xff\x25(.{4})", re.DOTALL)
# Perhaps `bti c`; and then `adrp x16, PAGE` and `ldr x17, [x16, OFFSET]`.
_ARM_LANDING_PAD = b"\x5f\x24\x03\xd5"
_ADRP_MASK, _ADRP, _LDR_MASK, _LDR = 0x9F00001F, 0x90000010, 0xFFC003FF, 0xF9400211


def _x86_slot(address: int, code: bytes) -> int | None:
    found = _X86_STUB.match(code)
    return address + found.end() + int.from_bytes(found[1], "little", signed=True) if found else None


def _arm_slot(address: int, code: bytes) -> int | None:
    first = len(_ARM_LANDING_PAD) if code.startswith(_ARM_LANDING_PAD) else 0
    adrp, ldr = struct.unpack_from("<II", code.ljust(_USUAL_SIZE, b"\0"), first)
    if adrp & _ADRP_MASK != _ADRP or ldr & _LDR_MASK != _LDR:
        return None
    pages = (adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3
    signed_pages = pages - (pages >> 20 << 21)
    return int(((address + first >> 12) + signed_pages << 12) + 8 * (ldr >> 10 & 0xFFF))


def stub_names(image: Image, symbols: Symbols) -> Iterator[tuple[int, int, str]]:
    """The address and the size of each stub, with the name of the function that it leads to."""
    slot_of = _arm_slot if image.machine == "aarch64" else _x86_slot
    for section in (name for name in STUBS if name in image.sections):
        size = image.sections[section].header.sh_entsize or _USUAL_SIZE
        for address in image.span(section)[::size]:
            relocation = image.relocations.get(slot_of(address, image.read(address, _USUAL_SIZE)) or 0)
            if relocation and relocation.symbol:
                yield address, size, symbols.dynamic[relocation.symbol].name
