"""The entries of a file's debug information, as libdw reads them."""

from __future__ import annotations

import bisect
import ctypes
import enum
import functools
from collections.abc import Iterable, Iterator
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from perfbpfd.host.elf import libdw
from perfbpfd.host.elf.libdw import Expression, Operation
from perfbpfd.kernel.libraries import declare


class Tag(enum.IntEnum):
    """DW_TAG_*: what an entry describes."""

    ARRAY = 0x01
    CLASS = 0x02
    ENUM = 0x04
    PARAMETER = 0x05
    BLOCK = 0x0B
    MEMBER = 0x0D
    POINTER = 0x0F
    REFERENCE = 0x10
    STRUCT = 0x13
    FUNCTION_TYPE = 0x15
    TYPEDEF = 0x16
    UNION = 0x17
    BASE_CLASS = 0x1C
    INLINED_COPY = 0x1D
    SUBRANGE = 0x21
    BASE_TYPE = 0x24
    CONST = 0x26
    ENUMERATOR = 0x28
    FUNCTION = 0x2E
    VARIABLE = 0x34
    VOLATILE = 0x35
    RESTRICT = 0x37
    NAMESPACE = 0x39
    PARTIAL_UNIT = 0x3C
    RVALUE_REFERENCE = 0x42
    ATOMIC = 0x47
    PARAMETER_PACK = 0x4107


class At(enum.IntEnum):
    """DW_AT_*: an entry's attributes."""

    LOCATION = 0x02
    NAME = 0x03
    BYTE_SIZE = 0x0B
    BIT_OFFSET = 0x0C
    BIT_SIZE = 0x0D
    LINE_TABLE = 0x10
    LOW_PC = 0x11
    CONST_VALUE = 0x1C
    INLINE = 0x20
    PRODUCER = 0x25
    UPPER_BOUND = 0x2F
    ABSTRACT_ORIGIN = 0x31
    ARTIFICIAL = 0x34
    CALLING_CONVENTION = 0x36
    COUNT = 0x37
    MEMBER_LOCATION = 0x38
    DECL_COLUMN = 0x39
    DECL_LINE = 0x3B
    DECLARATION = 0x3C
    ENCODING = 0x3E
    FRAME_BASE = 0x40
    SPECIFICATION = 0x47
    TYPE = 0x49
    # Go marks its results with this.
    VARIABLE_PARAMETER = 0x4B
    ENTRY_PC = 0x52
    CALL_COLUMN = 0x57
    CALL_FILE = 0x58
    CALL_LINE = 0x59
    SIGNATURE = 0x69
    DATA_BIT_OFFSET = 0x6B
    LINKAGE_NAME = 0x6E
    STRING_OFFSETS_BASE = 0x72
    ALL_CALLS = 0x7A
    OLD_LINKAGE_NAME = 0x2007
    OLD_ALL_CALLS = 0x2117


class Die(ctypes.Structure):
    """libdw's Dwarf_Die."""

    _fields_ = (("addr", c_void_p), ("cu", c_void_p), ("abbrev", c_void_p), ("padding", c_uint64))


class _Attribute(ctypes.Structure):
    """libdw's Dwarf_Attribute."""

    _fields_ = (("code", c_uint), ("form", c_uint), ("valp", c_void_p), ("cu", c_void_p))


_P, _WORD = c_void_p, POINTER(c_uint64)
_FunctionCallback = ctypes.CFUNCTYPE(c_int, POINTER(Die), c_void_p)
# Each function's result and arguments.
_PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {
    "dwarf_begin": (_P, [c_int, c_int]),
    "dwarf_begin_elf": (_P, [_P, c_int, _P]),
    "dwarf_end": (c_int, [_P]),
    "dwarf_getelf": (_P, [_P]),
    "dwarf_setalt": (None, [_P, _P]),
    "dwarf_nextcu": (c_int, [_P, c_uint64, _WORD, _WORD, _P, _P, _P]),
    "dwarf_offdie": (_P, [_P, c_uint64, _P]),
    "dwarf_offdie_types": (_P, [_P, c_uint64, _P]),
    "dwarf_dieoffset": (c_uint64, [_P]),
    "dwarf_diecu": (_P, [_P, _P, _P, _P]),
    "dwarf_tag": (c_int, [_P]),
    "dwarf_child": (c_int, [_P, _P]),
    "dwarf_siblingof": (c_int, [_P, _P]),
    "dwarf_attr": (_P, [_P, c_uint, _P]),
    "dwarf_attr_integrate": (_P, [_P, c_uint, _P]),
    "dwarf_formstring": (c_char_p, [_P]),
    "dwarf_formudata": (c_int, [_P, _WORD]),
    "dwarf_formflag": (c_int, [_P, POINTER(c_bool)]),
    "dwarf_formref_die": (_P, [_P, _P]),
    "dwarf_entrypc": (c_int, [_P, _WORD]),
    "dwarf_haspc": (c_int, [_P, c_uint64]),
    "dwarf_ranges": (c_ssize_t, [_P, c_ssize_t, _WORD, _WORD, _WORD]),
    "dwarf_getlocations": (c_ssize_t, [_P, c_ssize_t, _WORD, _WORD, _WORD, _P, POINTER(c_size_t)]),
    "dwarf_getlocation": (c_int, [_P, _P, POINTER(c_size_t)]),
    "dwarf_getlocation_attr": (c_int, [_P, _P, _P]),
    "dwarf_getlocation_die": (c_int, [_P, _P, _P]),
    "dwarf_formaddr": (c_int, [_P, _WORD]),
    "dwarf_getfuncs": (c_ssize_t, [_P, _FunctionCallback, _P, c_ssize_t]),
    "dwarf_decl_file": (c_char_p, [_P]),
    "dwarf_getsrclines": (c_int, [_P, POINTER(_P), POINTER(c_size_t)]),
    "dwarf_getsrc_die": (_P, [_P, c_uint64]),
    "dwarf_getsrcfiles": (c_int, [_P, POINTER(_P), POINTER(c_size_t)]),
    "dwarf_filesrc": (c_char_p, [_P, c_size_t, _P, _P]),
    "dwarf_onesrcline": (_P, [_P, c_size_t]),
    "dwarf_lineaddr": (c_int, [_P, _WORD]),
    "dwarf_lineno": (c_int, [_P, POINTER(c_int)]),
    "dwarf_linecol": (c_int, [_P, POINTER(c_int)]),
    "dwarf_linebeginstatement": (c_int, [_P, POINTER(c_bool)]),
    "dwarf_linesrc": (c_char_p, [_P, _P, _P]),
    "memmem": (_P, [_P, c_size_t, c_char_p, c_size_t]),
}
# DW_FORM_sdata and DW_FORM_implicit_const. Any other constant has the sign of its type.
_SIGNED_FORMS = (0x0D, 0x21)
# The end of the addresses of a location that is no list.
EVERYWHERE = (1 << 64) - 1
_MOST_ORIGINS = 8
# How far into its entry a name or a reference to the origin can lie.
_FARTHEST_ATTRIBUTE = 40
# DW_FORM_block1 and DW_FORM_exprloc
_SHORT_BLOCK, _EXPRESSION = 0x0A, 0x18
# DW_OP_addr and DW_OP_convert
_ADDRESS, CONVERT = 0x03, 0xA8
# DW_ATE_signed and DW_ATE_signed_char
SIGNED_ENCODINGS = (0x05, 0x06)

_functions_found: list[Die] = []


@_FunctionCallback  # type: ignore[untyped-decorator]
def _note_function(die: Any, _: object) -> int:
    """It is made now, since a confined process could not get the executable memory for it."""
    _functions_found.append(Die.from_buffer_copy(die.contents))
    return 0


@functools.cache
def library() -> ctypes.CDLL:
    declare(libdw.library(), _PROTOTYPES)
    return libdw.library()


def _operation(attribute: _Attribute, operation: Operation) -> tuple[int, int, int]:
    """An operation's code and operands. For a conversion, those are the bits of its type, and whether it has a sign."""
    if operation.atom != CONVERT:
        return operation.atom, operation.number, operation.number2
    die = Die()
    if library().dwarf_getlocation_die(byref(attribute), byref(operation), byref(die)):
        return CONVERT, 64, False
    # LLVM's type of one bit has the size 0.
    bits = min(8 * (Entry(die).number(At.BYTE_SIZE) or 0) or 1, 64)
    return CONVERT, bits, Entry(die).number(At.ENCODING) in SIGNED_ENCODINGS


class Location(NamedTuple):
    """Where a variable is while the program is between two addresses."""

    start: int
    end: int
    expression: Expression


class Line(NamedTuple):
    """A row of the table that leads from addresses to the source."""

    address: int
    file: bytes
    line: int
    column: int
    begins_statement: bool


class Entry:
    """One entry. An attribute that it lacks is taken from the entries that it completes, unless that is said."""

    def __init__(self, die: Die) -> None:
        self.die = byref(die)
        # Where it lies in this process's memory, which tells it from all others.
        self.position: int = die.addr
        self._unit: int = die.cu

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and other.position == self.position

    def __hash__(self) -> int:
        return hash(self.position)

    @functools.cached_property
    def tag(self) -> int:
        return int(library().dwarf_tag(self.die))

    @property
    def offset(self) -> int:
        """Where it lies in its section."""
        return int(library().dwarf_dieoffset(self.die))

    @property
    def unit(self) -> Entry:
        """The entry of its compilation unit."""
        die = Die()
        library().dwarf_diecu(self.die, byref(die), None, None)
        return Entry(die)

    def children(self, *tags: Tag) -> Iterator[Entry]:
        """Those with one of these tags, or all."""
        die = Die()
        status = library().dwarf_child(self.die, byref(die))
        while status == 0:
            child, die = Entry(die), Die()
            if not tags or child.tag in tags:
                yield child
            status = library().dwarf_siblingof(child.die, byref(die))

    def child_positions(self) -> list[int]:
        """The same, quickly, for an entry that has many."""
        die, positions, to_sibling = Die(), [], library().dwarf_siblingof
        pointer = byref(die)
        status = library().dwarf_child(self.die, pointer)
        while status == 0:
            positions.append(die.addr)
            status = to_sibling(pointer, pointer)
        return positions

    def _attribute(self, name: At, is_own: bool = False) -> _Attribute | None:
        attribute = _Attribute()
        find = library().dwarf_attr if is_own else library().dwarf_attr_integrate
        return attribute if find(self.die, name, byref(attribute)) else None

    def _location_attribute(self, name: At) -> _Attribute | None:
        """Go writes an expression as a short block, which libdw may refuse. Its bytes are the same in both forms."""
        attribute = self._attribute(name, is_own=True)
        if attribute and attribute.form == _SHORT_BLOCK and ctypes.string_at(attribute.valp, 1) < b"\x80":
            attribute.form = _EXPRESSION
        return attribute

    def having_attribute_at(self, position: int, names: Iterable[At]) -> Iterator[Entry]:
        """For a unit: the entries that would have one of these attributes at a position, if they began shortly before.

        The true one is among them, if there is one. Any other is only bytes that look like an entry.
        """
        die, attribute, find = Die(cu=self._unit), _Attribute(), library().dwarf_attr
        arguments = [(byref(die), name, byref(attribute)) for name in names]
        for start in range(position - 1, max(position - _FARTHEST_ATTRIBUTE, self.position), -1):
            die.addr, die.abbrev = start, None
            if any(find(*each) and attribute.valp == position for each in arguments):
                yield Entry(Die.from_buffer_copy(die))

    def has_own(self, name: At) -> bool:
        return self._attribute(name, is_own=True) is not None

    def flag(self, name: At) -> bool:
        attribute, value = self._attribute(name), c_bool()
        return bool(attribute) and not library().dwarf_formflag(byref(attribute or value), byref(value)) and value.value

    def number(self, name: At) -> int | None:
        attribute, value = self._attribute(name), c_uint64()
        if attribute is None or library().dwarf_formudata(byref(attribute), byref(value)):
            return None
        return c_int64(value.value).value if attribute.form in _SIGNED_FORMS else value.value

    def text(self, name: At) -> str:
        attribute = self._attribute(name)
        return (library().dwarf_formstring(byref(attribute)) or b"").decode(errors="replace") if attribute else ""

    def reference(self, name: At, is_own: bool = False) -> Entry | None:
        attribute, die = self._attribute(name, is_own), Die()
        return Entry(die) if attribute and library().dwarf_formref_die(byref(attribute), byref(die)) else None

    @functools.cached_property
    def name(self) -> str:
        return self.text(At.NAME)

    @property
    def linkage_name(self) -> str:
        return self.text(At.LINKAGE_NAME) or self.text(At.OLD_LINKAGE_NAME)

    @property
    def origin(self) -> Entry | None:
        """The entry that this one completes: the abstract function of a copy, or the declaration of a definition."""
        return self.reference(At.ABSTRACT_ORIGIN, is_own=True) or self.reference(At.SPECIFICATION, is_own=True)

    def with_origins(self) -> list[Entry]:
        """This entry, the one that it completes, and so on."""
        found = [self]
        while len(found) < _MOST_ORIGINS and (origin := found[-1].origin):
            found.append(origin)
        return found

    @property
    def file(self) -> bytes:
        """The source file of its declaration."""
        return bytes(library().dwarf_decl_file(self.die) or b"")

    @property
    def entry_address(self) -> int | None:
        address = c_uint64()
        return None if library().dwarf_entrypc(self.die, byref(address)) else address.value

    def ranges(self) -> list[range]:
        """The addresses of its code."""
        found, position, base, start, end = [], 0, c_uint64(), c_uint64(), c_uint64()
        while (position := library().dwarf_ranges(self.die, position, byref(base), byref(start), byref(end))) > 0:
            found.append(range(start.value, end.value))
        return found

    def has_address(self, address: int) -> bool:
        return bool(library().dwarf_haspc(self.die, address) > 0)

    def locations(self, name: At = At.LOCATION) -> list[Location]:
        """In the order of the file. Those that hold for no instruction are among them."""
        attribute, found, position = self._location_attribute(name), [], 0
        base, start, end, operations, count = c_uint64(), c_uint64(), c_uint64(), POINTER(Operation)(), c_size_t()
        results = [byref(each) for each in (base, start, end, operations, count)]
        while attribute and (position := library().dwarf_getlocations(byref(attribute), position, *results)) > 0:
            expression = tuple(_operation(attribute, operations[number]) for number in range(count.value))
            found.append(Location(start.value, end.value, expression))
        return found

    @property
    def static_address(self) -> int | None:
        """That of a variable which always lies in one place."""
        attribute, operations, count = self._location_attribute(At.LOCATION), POINTER(Operation)(), c_size_t()
        if not attribute or library().dwarf_getlocation(byref(attribute), byref(operations), byref(count)):
            return None
        if count.value != 1:
            return None
        if operations[0].atom == _ADDRESS:
            return int(operations[0].number)
        # It may be the number of an address in its unit's table.
        indexed, address = _Attribute(), c_uint64()
        failed = library().dwarf_getlocation_attr(byref(attribute), operations, byref(indexed))
        return None if failed or library().dwarf_formaddr(byref(indexed), byref(address)) else address.value

    def parameters(self) -> list[Entry]:
        """Those of a function, with those in a template's pack among them."""
        children = self.children(Tag.PARAMETER, Tag.PARAMETER_PACK)
        return [
            each
            for child in children
            for each in ([child] if child.tag == Tag.PARAMETER else child.children(Tag.PARAMETER))
        ]

    @property
    def is_unoptimised(self) -> bool:
        """Whether a function of clang's is. Only an optimised one is marked as describing all its calls."""
        is_marked = self.has_own(At.ALL_CALLS) or self.has_own(At.OLD_ALL_CALLS)
        return not is_marked and self.unit.text(At.PRODUCER).find("rustc") < 0

    def functions(self) -> list[Entry]:
        """For a unit: the functions that it defines, at any depth."""
        _functions_found.clear()
        library().dwarf_getfuncs(self.die, _note_function, None, 0)
        return [Entry(die) for die in _functions_found]

    def file_numbered(self, number: int) -> bytes:
        """For a unit: the source file that its entries mean by a number."""
        files, count = c_void_p(), c_size_t()
        failed = library().dwarf_getsrcfiles(self.die, byref(files), byref(count))
        return b"" if failed else bytes(library().dwarf_filesrc(files, number, None, None) or b"")

    def line_at(self, address: int) -> tuple[bytes, int]:
        """For a unit: the source file and the line of the code at an address. They are empty and 0 if unknown."""
        row, line = library().dwarf_getsrc_die(self.die, address), c_int()
        if not row or library().dwarf_lineno(row, byref(line)):
            return b"", 0
        return library().dwarf_linesrc(row, None, None) or b"", line.value

    def lines(self, addresses: range) -> Iterator[Line]:
        """For a unit: its rows at these addresses, in order."""
        dw, table, count = library(), c_void_p(), c_size_t()
        address, line, column, begins = c_uint64(), c_int(), c_int(), c_bool()

        def address_of(number: int) -> int:
            dw.dwarf_lineaddr(dw.dwarf_onesrcline(table, number), byref(address))
            return address.value

        numbers = range(0 if dw.dwarf_getsrclines(self.die, byref(table), byref(count)) else count.value)
        first, end = (bisect.bisect_left(numbers, at, key=address_of) for at in (addresses.start, addresses.stop))
        for number in numbers[first:end]:
            row = dw.dwarf_onesrcline(table, number)
            dw.dwarf_lineno(row, byref(line))
            dw.dwarf_linecol(row, byref(column))
            dw.dwarf_linebeginstatement(row, byref(begins))
            file = dw.dwarf_linesrc(row, None, None) or b""
            yield Line(address_of(number), file, line.value, column.value, begins.value)
