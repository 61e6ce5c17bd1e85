"""A function's parameters and results: their names, their types, and where each is at one instruction."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from perfbpfd.host.elf import golang
from perfbpfd.host.elf.answers import Function, Parameter, Prototype, Slice, TypeInfo, TypeKind
from perfbpfd.host.elf.code import Disassembly, Undecodable
from perfbpfd.host.elf.dwarf import locations
from perfbpfd.host.elf.dwarf.entries import EVERYWHERE, At, Entry, Location, Tag
from perfbpfd.host.elf.dwarf.prologue import Prologue
from perfbpfd.host.elf.dwarf.search import DebugInfo
from perfbpfd.host.elf.dwarf.types import ProgramTypes
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.kernel.registers import CONVENTIONS

# DW_CC_nocall: the compiler has changed how the function is called.
_CHANGED_CONVENTION = 3
_WORD = 8
_DROPS_ARGUMENTS = re.compile(r"clang|rustc")
_NUMBERS = (TypeKind.INTEGER, TypeKind.POINTER)


class Calls:
    """Describes the calls of the functions of one binary."""

    def __init__(
        self, image: Image, symbols: Symbols, code: Disassembly, debug: DebugInfo, types: ProgramTypes
    ) -> None:
        self._image = image
        self._symbols = symbols
        self._code = code
        self._debug = debug
        self._types = types
        self._registers = CONVENTIONS[image.machine]

    def prototype(self, place: Function) -> Prototype | None:
        """None if the debug information does not have the function."""
        if place.inlined_copy:
            function = self._debug.numbered(place.inlined_copy)
            outer = next(each for each in self._debug.around(function) if each.tag == Tag.FUNCTION)
        else:
            start, _ = self._symbols.extent_around(place.start) or (place.start, 0)
            found = self._debug.source_function_at(start)
            # Folded functions differ in their types.
            if found is None or place.shared_with:
                return None
            function = outer = found
        prototype = self._types.prototype(function)
        producer = outer.unit.text(At.PRODUCER)
        concrete = {each.name: each for each in function.parameters() if each.name}
        parameters = []
        for parameter in prototype.parameters:
            entry = concrete.get(parameter.name)
            slices = self._slices(entry, parameter.type, outer, place) if entry else ()
            trusted = tuple(each for each in slices if _is_as_passed(each, parameter.type, place, producer))
            has_location = entry is not None and entry.has_own(At.LOCATION)
            may_be_dropped = not has_location and parameter.type.size > 0 and bool(_DROPS_ARGUMENTS.search(producer))
            parameters.append(
                replace(parameter, slices=trusted, may_be_dropped=may_be_dropped and not function.is_unoptimised)
            )
        if place.is_entry:
            parameters = _without_rivals(parameters)
        if place.is_entry and not place.is_clone and producer.startswith("GNU "):
            parameters = self._by_convention(function, prototype, parameters)
        keeps_result = function.number(At.CALLING_CONVENTION) != _CHANGED_CONVENTION
        return replace(
            prototype,
            parameters=tuple(parameters),
            in_registers=dict(pair for each in parameters for pair in self._in_registers(each)),
            result_words=tuple(self._result_words(prototype)) if keeps_result else (),
            keeps_result=keeps_result,
        )

    def _by_convention(self, function: Entry, prototype: Prototype, parameters: list[Parameter]) -> list[Parameter]:
        """GCC calls all but clones as the convention says, which is plain for as long as the parameters are numbers."""
        has_hidden = any(
            each.flag(At.ARTIFICIAL) for origin in function.with_origins() for each in origin.parameters()[1:]
        )
        if has_hidden or prototype.results[0].kind is TypeKind.STRUCT:
            return parameters
        free, placed = list(self._registers.arguments), list(parameters)
        for number, parameter in enumerate(parameters):
            if parameter.type.kind is TypeKind.FLOAT:
                continue
            if parameter.type.kind not in _NUMBERS or not free:
                break
            usual = Slice(free.pop(0), size=parameter.type.size)
            if parameter.slices and parameter.slices[0].register != usual.register:
                return parameters
            placed[number] = replace(parameter, slices=(usual,))
        return placed

    def _in_registers(self, parameter: Parameter) -> Iterator[tuple[str, tuple[str, TypeInfo]]]:
        """For each register or word of the stack that holds one number: the parameter's name, and the number's type."""
        for part in parameter.slices:
            is_on_stack = part.register == "sp" and part.is_in_memory and len(part.offsets) == 1
            if not is_on_stack and (part.is_in_memory or part.offsets != (0,) or part.shift):
                continue
            name = f"sp+{part.offsets[0]}" if is_on_stack else part.register
            if parameter.type.kind in _NUMBERS and not part.start:
                yield name, (parameter.name, parameter.type)
            elif parameter.type.kind is TypeKind.STRUCT and not is_on_stack:
                leaves = self._types.leaves(parameter.type)
                inside = [each for each in leaves if 0 <= each.bit_offset // 8 - part.start < part.size]
                if len(inside) == 1 and inside[0].type.kind in _NUMBERS and not inside[0].bits:
                    yield name, ("", inside[0].type)

    def _result_words(self, prototype: Prototype) -> Iterator[TypeInfo]:
        """The types in the first registers of the result, as far as they are known. Go gives each number its own."""
        for result in prototype.results:
            is_spread = prototype.is_go and result.kind is TypeKind.STRUCT
            words = [each.type for each in self._types.leaves(result)] if is_spread else [result]
            words = [each for each in words if each.kind is not TypeKind.FLOAT or not prototype.is_go]
            if any(each.kind not in _NUMBERS for each in words) or len(words) > len(self._registers.go_words):
                return
            yield from words

    def _slices(self, parameter: Entry, type_: TypeInfo, outer: Entry, place: Function) -> Iterator[Slice]:
        found = parameter.locations()
        if not found and (constant := parameter.number(At.CONST_VALUE)) is not None:
            yield Slice("", (constant,), size=type_.size)
        elif found and place.is_entry:
            with contextlib.suppress(Undecodable):
                yield from self._at_entry(found, type_.size, outer, place)
        elif here := next(
            (each for each in found if each.start <= place.address < max(each.end, each.start + 1)), None
        ):
            is_unwritten = here.end == EVERYWHERE and place.inlined_copy
            parts = self._evaluated(here, type_.size, outer, lambda: self._frame_address(place.address))
            # A parameter that has its home in the frame need not have been put there when its copy begins.
            yield from (each for each in parts if not (is_unwritten and each.is_in_memory))

    def _evaluated(self, where: Location, size: int, outer: Entry, frame_address: locations.Base) -> Iterator[Slice]:
        machine = self._image.machine

        def frame_base() -> Slice | None:
            bases = outer.locations(At.FRAME_BASE)
            return (
                locations.evaluate(bases[0].expression, _WORD, machine, lambda: None, frame_address)
                if len(bases) == 1
                else None
            )

        return locations.slices(where.expression, size, machine, frame_base, frame_address)

    def _at_entry(self, found: list[Location], size: int, outer: Entry, place: Function) -> Iterator[Slice]:
        registers, first = self._registers, min(found, key=lambda each: abs(each.start - place.start))
        frame_address = Slice(Slice.ENTRY_STACK, (registers.return_address,))
        parts = list(self._evaluated(first, size, outer, lambda: frame_address))
        arguments = registers.go_words if place.is_go else registers.arguments
        holds_at_once = first.start == place.start or all(each.register in arguments for each in parts)
        if first.end != EVERYWHERE and first.start != place.start:
            holds_at_once = False
        until = None if first.end == EVERYWHERE else first.start
        for part in parts:
            is_in_frame = part.register in ("sp", "bp", "x29", Slice.ENTRY_STACK)
            if (part.is_constant and first.start <= place.start) or (holds_at_once and not is_in_frame):
                yield part
            else:
                begins = place.address if place.is_go else place.start
                prologue = Prologue(self._code, registers, begins, None if is_in_frame else until)
                if is_in_frame or until in (None, prologue.address):
                    # Go keeps room among its caller's arguments for those that come in registers.
                    yield from locations.at_entry(part, prologue, None if place.is_go else registers.return_address)

    @cached_property
    def _go_frames(self) -> golang.FrameSizes:
        return golang.FrameSizes(self._image, self._symbols.go)

    def _frame_address(self, address: int) -> Slice | None:
        """The caller's stack pointer, as it can be worked out at an address."""
        if self._symbols.go and (frame := self._go_frames.at(address)):
            return Slice("sp", (frame.size + self._registers.return_address,))
        rule = self._code.rule_at(address)
        return rule and locations.evaluate(rule.frame_address, _WORD, self._image.machine, lambda: None, lambda: None)


def _is_as_passed(part: Slice, type_: TypeInfo, place: Function, producer: str) -> bool:
    """Whether a slice is the argument itself, and not what the function makes of it before its first instruction.

    Only GCC tells those two apart, and not when it optimises at link time.
    """
    if not (place.is_entry or place.inlined_copy):
        return True
    if place.inlined_copy and producer.startswith("GNU ") and not producer.startswith("GNU GIMPLE"):
        return True
    if part.is_constant:
        return place.is_clone and "GIMPLE" not in producer
    if part.is_in_memory:
        is_by_reference = type_.kind is TypeKind.STRUCT and part.offsets == (0,) and part.size == type_.size
        return is_by_reference or part.register == "sp"
    return part.offsets == (0,)


def _without_rivals(parameters: list[Parameter]) -> list[Parameter]:
    """Two parameters in one register means that one has been given the other's value. Neither is trusted then."""

    def registers_of(parameter: Parameter) -> set[str]:
        return {each.register for each in parameter.slices if not each.is_in_memory and each.offsets == (0,)} - {""}

    users = Counter(itertools.chain.from_iterable(map(registers_of, parameters)))
    return [
        replace(each, slices=()) if any(users[name] > 1 for name in registers_of(each)) else each for each in parameters
    ]
