"""A binary's rules for unwinding (its call frame information), read with elfutils' libdw.

`dwarf/entries.py` has the rest of that library.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from ctypes import POINTER, byref, c_bool, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any, NamedTuple

from perfbpfd.host.elf.libelf import ElfFile
from perfbpfd.kernel.libraries import declare, load_library


class Operation(ctypes.Structure):
    """libdw's Dwarf_Op."""

    _fields_ = (("atom", c_uint8), ("number", c_uint64), ("number2", c_uint64), ("offset", c_uint64))


_OPERATIONS = [POINTER(POINTER(Operation)), POINTER(c_size_t)]
# Each function's result and arguments.
_PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {
    "dwarf_getcfi_elf": (c_void_p, [c_void_p]),
    "dwarf_getcfi": (c_void_p, [c_void_p]),
    "dwarf_cfi_end": (c_int, [c_void_p]),
    "dwarf_cfi_addrframe": (c_int, [c_void_p, c_uint64, POINTER(c_void_p)]),
    "dwarf_frame_info": (c_int, [c_void_p, POINTER(c_uint64), POINTER(c_uint64), POINTER(c_bool)]),
    "dwarf_frame_cfa": (c_int, [c_void_p, *_OPERATIONS]),
    "dwarf_frame_register": (c_int, [c_void_p, c_int, POINTER(Operation), *_OPERATIONS]),
    "free": (None, [c_void_p]),
}
# libdw spells a simple rule into this much room of the caller's.
_SIMPLE_RULE = 3

# A DWARF expression: each operation's code and its two operands.
Expression = tuple[tuple[int, int, int], ...]


class Rule(NamedTuple):
    """How to get from a frame to its caller's. The frame's address is the caller's stack pointer.

    A register's expression gives where it was saved. It is empty if the register is unchanged.
    """

    frame_address: Expression
    # None in the outermost frame.
    return_address: Expression | None
    registers: dict[int, Expression]
    # The caller was interrupted, so its address is that of an instruction that has not run yet.
    is_signal: bool = False


@functools.cache
def library() -> ctypes.CDLL:
    """Raises HostError."""
    loaded = load_library("libdw.so.1", "uprobes and user stacks need it: apt install libdw1", ctypes.CDLL)
    declare(loaded, _PROTOTYPES)
    return loaded


def _end(table: int | None, file: ElfFile) -> None:
    """The file is an argument so that it lives until now."""
    library().dwarf_cfi_end(table)


class Rules:
    """A table of rules, in memory."""

    def __init__(self, table: int | None, owner: object) -> None:
        """`table` is libdw's, and lives as long as `owner`."""
        self._table, self._owner = table, owner
        self._room = (Operation * _SIMPLE_RULE)()
        self._operations, self._count = POINTER(Operation)(), c_size_t()

    @classmethod
    def of_eh_frame(cls, file: ElfFile) -> Rules:
        """They are read at once, and the file is then closed."""
        rules = cls(library().dwarf_getcfi_elf(file.handle), file)
        file.close_descriptor()
        weakref.finalize(rules, _end, rules._table, file)
        return rules

    def _expression(self, function: Any, *arguments: object) -> Expression | None:
        """What a function of libdw's gives, or None for a value that is not defined. Raises ValueError."""
        if function(*arguments, byref(self._operations), byref(self._count)):
            raise ValueError("a rule is damaged")
        if not self._count.value:
            return None if self._operations else ()
        return tuple((each.atom, each.number, each.number2) for each in self._operations[: self._count.value])

    def at(self, address: int, registers: tuple[int, ...]) -> tuple[Rule, int] | None:
        """The rule at an address for these registers, and the address up to which it holds. None if there is none."""
        libdw, frame, end, is_signal = library(), c_void_p(), c_uint64(), c_bool()
        if not self._table or libdw.dwarf_cfi_addrframe(self._table, address, byref(frame)):
            return None

        def saved(register: int) -> Expression | None:
            return self._expression(libdw.dwarf_frame_register, frame, register, self._room)

        try:
            return_register = libdw.dwarf_frame_info(frame, None, byref(end), byref(is_signal))
            frame_address = self._expression(libdw.dwarf_frame_cfa, frame) or ()
            changed = {register: expression for register in registers if (expression := saved(register))}
            return Rule(frame_address, saved(return_register), changed, is_signal.value), end.value
        except ValueError:
            return None
        finally:
            libdw.free(frame)
