"""The types of a program, as plain data for the daemon."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from perfbpfd.base.errors import mismatch
from perfbpfd.host.elf.answers import Member, Parameter, Prototype, TypeInfo, TypeKind
from perfbpfd.host.elf.dwarf.entries import SIGNED_ENCODINGS, At, Entry, Tag
from perfbpfd.host.elf.dwarf.search import DebugInfo
from perfbpfd.host.elf.symbols import ElfSymbol

VOID = TypeInfo(TypeKind.OTHER, "void")
_POINTER_SIZE = 8
_POINTERS = {Tag.POINTER: "*", Tag.REFERENCE: "&", Tag.RVALUE_REFERENCE: "&&"}
_RECORDS = {Tag.STRUCT: "struct", Tag.CLASS: "class", Tag.UNION: "union"}
_KEYWORDS = {**_RECORDS, Tag.ENUM: "enum"}
_QUALIFIERS = (Tag.CONST, Tag.VOLATILE, Tag.RESTRICT, Tag.ATOMIC)
# DW_ATE_*: an address, a boolean, and unsigned numbers and characters; then the characters of either sign.
_UNSIGNED, _CHARACTERS = (0x01, 0x02, 0x07, 0x08, 0x10), (0x06, 0x08)
_FLOATING_POINT = 0x04
_PLUS_CONSTANT = 0x23
# The structs that are a string with its length: those of Go, Rust and C++. libc++'s keeps a short text elsewhere.
_TEXTS = re.compile(r"string|&(mut )?str|String|basic_string(_view)?<char\b.*")
_OF_GNU, _GNU_STRING_SIZE = "std::__cxx11::", 32
_LENGTHS = ("len", "length", "_M_string_length", "_M_len", "__size_", "__size")
_MOST_DEPTH = 32
# How many definitions of one name are compared.
_MOST_DEFINITIONS = 8


class ProgramTypes:
    """Describes the types of one binary. A struct's members are described only when they are asked for."""

    def __init__(self, debug: DebugInfo) -> None:
        self._debug = debug
        self._described: dict[Entry, TypeInfo] = {}

    def of(self, entry: Entry) -> TypeInfo:
        """The type of a variable, a parameter or a member, or of a function's result."""
        return self._describe(entry.reference(At.TYPE), 0)

    def of_variable(self, name: str, symbol: ElfSymbol) -> TypeInfo | None:
        """The type of the variable that has this symbol. The user knows it as `name`."""
        for entry in itertools.chain(self._debug.named(symbol.name), self._debug.named(name.rpartition("::")[2])):
            if entry.tag not in (Tag.VARIABLE, Tag.MEMBER):
                continue
            for each in (entry, *(self._debug.completing(entry) if not entry.has_own(At.LOCATION) else ())):
                if each.static_address == symbol.address and self._debug.is_real(each):
                    return self.of(each)
        return None

    def prototype(self, function: Entry) -> Prototype:
        """A function's, as its source has it. A copy may list fewer parameters, so its origin is asked."""
        origins = [each for each in function.with_origins() if not each.has_own(At.DECLARATION)]
        declared = next(filter(None, (each.parameters() for each in reversed(origins))), [])
        parameters = (Parameter(each.name, self.of(each)) for each in declared if not each.flag(At.VARIABLE_PARAMETER))
        is_go = function.unit.text(At.PRODUCER).startswith("Go ")
        # Go has its results among its parameters, some of them twice, and unnamed ones only in the body itself.
        of_go = {
            each.name: self.of(each) for each in function.children(Tag.PARAMETER) if each.flag(At.VARIABLE_PARAMETER)
        }
        return Prototype(tuple(parameters), tuple(of_go.values()) if is_go else (self.of(function),), is_go)

    def _describe(self, entry: Entry | None, depth: int) -> TypeInfo:
        if entry is None or depth > _MOST_DEPTH:
            return VOID
        if entry not in self._described:
            self._described[entry] = self._read(entry.reference(At.SIGNATURE) or entry, depth + 1)
        return self._described[entry]

    def _read(self, entry: Entry, depth: int) -> TypeInfo:
        tag, name, size = entry.tag, entry.name, entry.number(At.BYTE_SIZE) or 0
        if tag == Tag.BASE_TYPE:
            encoding = entry.number(At.ENCODING)
            if encoding == _FLOATING_POINT and size <= _POINTER_SIZE:
                return TypeInfo(TypeKind.FLOAT, name, size)
            if encoding not in (*_UNSIGNED, *SIGNED_ENCODINGS) or size not in (1, 2, 4, 8):
                return TypeInfo(TypeKind.OTHER, name, size)
            return TypeInfo(TypeKind.INTEGER, name, size, encoding in SIGNED_ENCODINGS, encoding in _CHARACTERS)
        if tag in _RECORDS:
            record = TypeInfo(TypeKind.STRUCT, self._spelling(entry), size, entry=self._debug.number_of(entry))
            if name.startswith("basic_string<char,") and self._debug.qualified_name(entry).startswith(_OF_GNU):
                # clang may leave its members to the library's own debug information.
                return replace(record, size=_GNU_STRING_SIZE, text=(0, _POINTER_SIZE))
            return replace(record, text=self._text_in(record)) if size and _TEXTS.fullmatch(name) else record
        inner = self._describe(entry.reference(At.TYPE), depth)
        if tag in _POINTERS:
            spelling = name or inner.spelling + ("" if inner.spelling.endswith("*") else " ") + _POINTERS[Tag(tag)]
            is_reference = tag != Tag.POINTER or name.startswith("&")
            return TypeInfo(TypeKind.POINTER, spelling, _POINTER_SIZE, target=inner, is_reference=is_reference)
        if tag == Tag.ENUM:
            return self._enum(entry, inner, size or inner.size)
        if tag == Tag.ARRAY:
            return self._array(entry, inner)
        if tag == Tag.TYPEDEF:
            # A uint8_t is an unsigned char underneath, but an array of them is no string.
            return replace(inner, spelling=name, is_character=inner.is_character and "char" in name.lower())
        if tag in _QUALIFIERS:
            is_shown = tag == Tag.CONST and inner.kind not in (TypeKind.POINTER, TypeKind.ARRAY)
            return replace(inner, spelling=f"const {inner.spelling}") if is_shown else inner
        return TypeInfo(TypeKind.OTHER, name or ("function" if tag == Tag.FUNCTION_TYPE else "an unknown type"), size)

    def _spelling(self, entry: Entry) -> str:
        """Only C needs a keyword before a name."""
        producer = entry.unit.text(At.PRODUCER)
        needs_keyword = not entry.name or (entry.name.isidentifier() and not re.search(r"^Go |rustc", producer))
        return f"{_KEYWORDS[Tag(entry.tag)]} {entry.name}".strip() if needs_keyword else entry.name

    def _enum(self, entry: Entry, base: TypeInfo, size: int) -> TypeInfo:
        if size not in (1, 2, 4, 8):
            return TypeInfo(TypeKind.OTHER, self._spelling(entry), size)
        values = [(each.name, each.number(At.CONST_VALUE) or 0) for each in entry.children(Tag.ENUMERATOR)]
        is_signed = base.is_signed or any(value < 0 for _, value in values)
        lowest = -(1 << 8 * size - 1) if is_signed else 0
        in_range = tuple((name, (value - lowest) % (1 << 8 * size) + lowest) for name, value in values)
        return TypeInfo(TypeKind.INTEGER, self._spelling(entry), size, is_signed, enumerators=in_range)

    def _array(self, entry: Entry, element: TypeInfo) -> TypeInfo:
        for dimension in reversed(list(entry.children(Tag.SUBRANGE))):
            count, last = dimension.number(At.COUNT), dimension.number(At.UPPER_BOUND)
            length = max(count or (0 if last is None else (last + 1) % (1 << 32)), 0)
            spelling = f"{element.spelling}[{length or ''}]"
            element = TypeInfo(TypeKind.ARRAY, spelling, element.size * length, target=element, length=length)
        return element

    def leaves(self, type_: TypeInfo, offset: int = 0, depth: int = 0) -> Iterator[Member]:
        """The members of a struct and of the structs in it that are no structs themselves, each with its distance."""
        for member in self.members(type_.entry) if type_.size and depth < _MOST_DEPTH else ():
            if member.type.kind is TypeKind.STRUCT:
                yield from self.leaves(member.type, offset + member.bit_offset, depth + 1)
            else:
                yield replace(member, bit_offset=offset + member.bit_offset)

    def _text_in(self, record: TypeInfo) -> tuple[int, int] | None:
        leaves = list(self.leaves(record))
        pointers = [each for each in leaves if each.type.target and each.type.kind is TypeKind.POINTER]
        lengths = [each for each in leaves if each.name in _LENGTHS and each.type.size == _POINTER_SIZE]
        is_plain = len(pointers) == len(lengths) == 1 and all(not each.bits for each in leaves)
        if not is_plain or (pointers[0].type.target or VOID).size != 1:
            return None
        return pointers[0].bit_offset // 8, lengths[0].bit_offset // 8

    def _definition(self, name: str, tags: tuple[Tag, ...]) -> Entry | None:
        """The type of this name, with its scopes or without. Raises ProbeError if several differ."""
        last_part = re.split(r"::(?![^<]*>)", name)[-1]
        candidates = (each for each in self._debug.named(last_part) if each.tag in tags)
        defined = (each for each in candidates if not each.has_own(At.DECLARATION) and self._debug.is_real(each))
        matching = (each for each in defined if f"::{self._debug.qualified_name(each)}".endswith(f"::{name}"))
        found = list(itertools.islice(matching, _MOST_DEFINITIONS))
        if len({self._shape(each) for each in found}) > 1:
            raise mismatch(f"several different types are named {name}", "use a name that only one of them has")
        return found[0] if found else None

    def _shape(self, entry: Entry) -> object:
        type_ = self._describe(entry, 0)
        members = self.members(type_.entry) if type_.kind is TypeKind.STRUCT else ()
        return type_.kind, type_.is_signed, tuple((each.name, each.bit_offset) for each in members) or type_.size

    def named(self, spelling: str) -> TypeInfo | None:
        """The type with a name such as `struct order`, `order_t` or `shop::Cart`."""
        keyword, _, name = spelling.partition(" ")
        if keyword in _KEYWORDS.values():
            entry = self._definition(name, (Tag.ENUM,) if keyword == "enum" else tuple(_RECORDS))
        else:
            entry = self._definition(spelling, (Tag.TYPEDEF, Tag.BASE_TYPE)) or self._definition(
                spelling, (*_KEYWORDS,)
            )
        return self._describe(entry, 0) if entry else None

    def members(self, number: int) -> list[Member]:
        """Those of a struct. The ones that it inherits come last, as members with no name."""
        entry: Entry | None = self._debug.numbered(number)
        if entry and entry.has_own(At.DECLARATION):
            entry = self._definition(self._debug.qualified_name(entry), tuple(_RECORDS))
        children = [*entry.children(Tag.MEMBER), *entry.children(Tag.BASE_CLASS)] if entry else []
        members = (self._member(child) for child in children if not child.has_own(At.DECLARATION))
        return [member for member in members if member]

    def _member(self, entry: Entry) -> Member | None:
        """None for one whose place is not fixed, as that of a virtual base."""
        type_, bits, offset = self.of(entry), entry.number(At.BIT_SIZE) or 0, entry.number(At.MEMBER_LOCATION)
        if offset is None and entry.has_own(At.MEMBER_LOCATION):
            expressions = [each.expression for each in entry.locations(At.MEMBER_LOCATION)]
            if len(expressions) != 1 or [code for code, _, _ in expressions[0]] != [_PLUS_CONSTANT]:
                return None
            offset = expressions[0][0][1]
        bit_offset = 8 * (offset or 0) + (entry.number(At.DATA_BIT_OFFSET) or 0)
        if (from_top := entry.number(At.BIT_OFFSET)) is not None:
            # It counts down from the highest bit of a whole number, and may be a negative one without a sign.
            from_top = from_top - (1 << 64) if from_top >> 63 > 0 else from_top
            bit_offset += 8 * (entry.number(At.BYTE_SIZE) or type_.size) - from_top - bits
        return Member(entry.name, type_, bit_offset, bits)
