"""The arguments and the result of a user's function, at one of its places: with their types where those are known."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from perfbpfd.base.errors import mismatch
from perfbpfd.host.elf.answers import Function, Parameter, Prototype, TypeInfo, TypeKind
from perfbpfd.host.elf.client import Binary
from perfbpfd.kernel.registers import Registers
from perfbpfd.probes.language import access
from perfbpfd.probes.language.access import Operand, Types
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import REGISTER, RESULT_REGISTER, UINT64, Int, Opaque, Piece, Type
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import Source, word_at
from perfbpfd.probes.sources.calls import argument_at, register
from perfbpfd.probes.sources.program_types import ProgramTypes, pieces_of, signature

_NO_TYPES = "no debug information has it; build with -g, or install the debug symbols and reload"


def _as_number(info: TypeInfo) -> Int:
    """A type's width and sign alone."""
    return Int(info.size, info.is_signed, info.spelling) if info.kind is TypeKind.INTEGER else UINT64


class UserCall:
    """The binary is asked for types only when one is needed."""

    def __init__(self, place: Function, original: Function | None, binary: Binary, registers: Registers) -> None:
        """For a clone or an inlined copy, `original` is the body that has the function's own registers."""
        self._place = place
        self._original = original
        self._binary = binary
        self._registers = registers
        self.types = ProgramTypes(binary)

    @cached_property
    def prototype(self) -> Prototype | None:
        return self._binary.prototype(self._place)

    @property
    def signature(self) -> str:
        return signature(self._place.name, self.prototype) if self.prototype else _NO_TYPES

    def named(self) -> dict[str, Operand]:
        """`args.NAME`"""
        parameters = self.prototype.parameters if self.prototype else ()
        return {each.name: partial(self._parameter, each) for each in parameters if each.name}

    def _parameter(self, parameter: Parameter, _: Types, type_: Type | None = None) -> Value:
        place, type_ = self._place, type_ or self.types.of(parameter.type)
        if parameter.type.kind in (TypeKind.FLOAT, TypeKind.OTHER):
            raise mismatch(
                f"{parameter.name} is a {type_.spelling}, and only integers, pointers and strings can be read"
            )
        self._need_unchanged(parameter.name, *(each.register for each in parameter.slices))
        value = access.in_pieces(pieces_of(parameter, self._registers, place.address), type_)
        if value is None:
            where = "in an inlined copy of" if place.inlined_copy else "in"
            hint = f"{place.name}+0 is only the calls of the function's own body" if place.has_moved_arguments else ""
            raise mismatch(
                f"{parameter.name} is optimised out {where} {place.name}, or its place at the entry is not known", hint
            )
        return value

    def _need_unchanged(self, name: str, *registers: str) -> None:
        if not self._place.changed_registers.isdisjoint(registers):
            message = f"{self._place.name} may have changed {name} by the first instruction at which it can be probed"
            raise mismatch(message, "count its calls only, or probe a caller")

    def positional(self) -> tuple[Operand, ...]:
        """`argN`"""
        return tuple(partial(self._positional, position) for position in range(Source.most_arguments))

    def _positional(self, position: int, types: Types) -> Value:
        place, registers = self._place, self._registers
        names = registers.go_words if place.is_go else registers.arguments
        if position >= len(names) and place.is_go:
            raise mismatch(f"Go passes only {len(names)} words in registers, and the rest cannot be read")
        on_stack = f"sp+{registers.return_address + WORD * (position - len(names))}"
        where = names[position] if position < len(names) else on_stack
        if place.has_moved_arguments:
            return self._as_in_original(position, where, types)
        self._need_unchanged(f"arg{position}", where.partition("+")[0])
        self._need_none_dropped(position, where)
        known = self.prototype.in_registers.get(where) if self.prototype and place.is_entry else None
        type_ = _as_number(known[1]) if known else REGISTER
        return (word_at(registers.offsets[where], type_) if place.is_go else argument_at(registers, position, type_))(
            types
        )

    def _need_none_dropped(self, position: int, where: str) -> None:
        """Raise ProbeError if a parameter before the one in this register may not have been passed."""
        for parameter in self.prototype.parameters if self.prototype and self._place.is_entry else ():
            if any(part.register == where for part in parameter.slices):
                return
            if parameter.may_be_dropped and parameter.type.kind is not TypeKind.FLOAT:
                lost = parameter.name or "a parameter"
                message = f"{self._place.name} may have lost {lost}, so arg{position} may be another"
                raise mismatch(message, "read the argument by its name", f"it is: {self.signature}")

    def _as_in_original(self, position: int, where: str, types: Types) -> Value:
        """The parameter that a call of the function itself has at this position, wherever it is here."""
        place, original = self._place, self._original and self._binary.prototype(self._original)
        name, info = original.in_registers.get(where, ("", None)) if original else ("", None)
        for parameter in self.prototype.parameters if self.prototype else ():
            if info and name and parameter.name == name:
                return self._parameter(parameter, types, _as_number(info))
        raise mismatch(
            f"{place.name} has {'an inlined copy' if place.inlined_copy else 'a clone'} whose arguments the compiler "
            f"may have moved, so it has no arg{position}",
            "read the argument by its name" if self.prototype else "count or time it only",
            f"{place.name}+0 is the original alone, if there is one",
        )

    @property
    def _result_registers(self) -> tuple[str, ...]:
        registers = self._registers
        return registers.go_words if self._place.is_go else (registers.result, registers.second_result)

    def _first_result(self) -> TypeInfo | None:
        """The type of what comes first in the result's registers, if it is known. Raises ProbeError if nothing does."""
        if self.prototype is None:
            return None
        if not self.prototype.keeps_result:
            raise mismatch(f"the result of {self._place.name} is optimised out")
        first = next((each for each in self.prototype.results if each.kind is not TypeKind.FLOAT), None)
        if first is None or (first.kind is TypeKind.OTHER and not first.size):
            raise mismatch(f"{self._place.name} returns nothing that can be read", f"it is: {self.signature}")
        return first

    def result(self, types: Types) -> Value:
        """`retval`"""
        first, word = self._first_result(), self._result_word(0, types)
        if first is None or (self._place.is_go and first.kind is TypeKind.STRUCT and not first.text):
            return word
        if first.kind in (TypeKind.INTEGER, TypeKind.POINTER):
            return access.typed(register(self._registers, self._result_registers[0]), self.types.of(first))
        if self._place.is_go and first.text:
            pieces = [Piece(WORD * n, WORD, self._result_word(n, types).word, is_in_memory=False) for n in range(2)]
            return access.in_pieces(pieces, self.types.of(first)) or word
        # Where its fields are depends on more than the debug information says.
        return replace(
            word, type=Opaque(f"{first.spelling} (a whole result, whose registers are retval[0] and retval[1])")
        )

    def result_words(self) -> tuple[Operand, ...]:
        """`retval[N]`"""
        return tuple(partial(self._result_word, position) for position in range(len(self._result_registers)))

    def _result_word(self, position: int, types: Types) -> Value:
        first, known = self._first_result(), self.prototype.result_words if self.prototype else ()
        if position and first and first.size <= WORD and not self._place.is_go:
            raise mismatch(f"{self._place.name} returns only one word", f"it is: {self.signature}")
        type_ = _as_number(known[position]) if position < len(known) else RESULT_REGISTER
        return word_at(self._registers.offsets[self._result_registers[position]], type_)(types)
