"""`usdt`: a static probe in an executable or a library. The kernel raises its semaphore."""

from __future__ import annotations

import fnmatch
import re
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason, mismatch, suggest
from perfbpfd.base.quantities import integer
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import Binary, UsdtNote
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.registers import CONVENTIONS, Registers
from perfbpfd.language.code import Code, literal, narrow
from perfbpfd.language.types import Int
from perfbpfd.language.values import Value
from perfbpfd.sources.base import Found, Site
from perfbpfd.sources.calls import register
from perfbpfd.sources.uprobe import PATH, FileSource, file_point

_X86_MEMORY = re.compile(r"([^(]*)\((%\w+)(?:,(%\w+)(?:,(\d))?)?\)")
_ARM_MEMORY = re.compile(r"\[(\w+)(?:, *#?(-?\w+))?\]")


def _register_name(text: str) -> str:
    """From an assembler's name for any part of a register to the name in pt_regs."""
    name = text.lstrip("%")
    if found := re.fullmatch(r"(r\d+)[dwb]?|[wx](\d+)|[re]?([abcd])[xl]|[re]?(si|di|bp|sp|ip)l?", name):
        return found[1] or (found[2] and f"x{found[2]}") or (found[3] and f"{found[3]}x") or found[4]
    return name


def read_argument(text: str, note: UsdtNote, binary: Binary, registers: Registers, code: Code) -> Value:
    """`text` is a size, negative if signed, then `@` and an assembler's operand."""
    size, _, operand = text.rpartition("@")
    unknown = mismatch(f"cannot read the USDT argument {text}")
    if size and size.lstrip("-") not in ("1", "2", "4", "8"):
        raise unknown
    width = int(size or "8")
    type_ = Int(abs(width), width < 0, f"{'s' if width < 0 else 'u'}{8 * abs(width)}")

    def content(name: str) -> str:
        if _register_name(name) not in registers.offsets:
            raise unknown
        return register(registers, _register_name(name))(code).code

    if (constant := integer(operand.lstrip("$#"))) is not None:
        return Value(type_, code.let(narrow(literal(constant), type_)))
    if found := _ARM_MEMORY.fullmatch(operand):
        displacement, base, index, scale = found[2] or "", found[1], None, None
    elif found := _X86_MEMORY.fullmatch(operand):
        displacement, base, index, scale = found.groups()
    else:
        return Value(type_, code.let(narrow(content(operand), type_)))
    offset = 0
    for part in filter(None, re.split(r"\+|(?=-)", displacement)):
        number = integer(part)
        if number is None and base == "%rip" and (address := binary.address_of(part)) is not None:
            number = address - note.address
        if number is None:
            raise unknown
        offset += number
    scaled = f" + {content(index)} * {int(scale or 1)}" if index else ""
    return code.load(f"{content(base)} + {literal(offset)}{scaled}", type_)


class Usdt(FileSource):
    name = "usdt"
    help = "A static probe in an executable or a library"
    form = "/absolute/path:provider:name"
    pattern = PATH + r"(:[^:\s]{1,200}){2}"
    terms = frozenset({"argN", "ip"})
    colons = 2

    def find(self, target: str, facts: Facts, at_return: bool) -> Found:
        path = self.path(target)
        pattern = target[len(path) + 1 :]
        registers = CONVENTIONS[facts.machine]

        def site(copy: Copy, binary: Binary, note: UsdtNote) -> Site:
            arguments = re.findall(r"(?:\[[^]]*\]|\S)+", note.arguments)
            return Site(
                f"{note.provider}:{note.name}",
                file_point(copy, note.offset, semaphore=note.semaphore),
                positional=tuple(partial(read_argument, text, note, binary, registers) for text in arguments),
                terms={"ip": register(registers, "ip")},
                signature=f"{note.provider}:{note.name}({', '.join(arguments)})",
            )

        def find(copy: Copy, binary: Binary) -> list[Site]:
            names = [f"{note.provider}:{note.name}" for note in binary.notes]
            notes = [note for note, name in zip(binary.notes, names, strict=True) if fnmatch.fnmatchcase(name, pattern)]
            if not notes:
                raise ProbeError(Reason.ABSENT, f"no USDT probe {pattern} in {path}", suggest(pattern, names))
            return [site(copy, binary, note) for note in notes]

        return self.in_copies(target, facts, find)


SOURCES = [Usdt()]
