"""The table in which the code of libbpf's <bpf/usdt.bpf.h> looks up where a USDT probe's arguments are.

That code takes the entry whose number is its hook's cookie, and SET_BPF leaves that 0. So each hook gets a
table of its own, with one entry.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64
from perfbpfd.compiling.loaders.tables import Table
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import Array, Struct, StructMember
from perfbpfd.probes.sources.base import ArgumentPlace

TABLE_NAME = "__bpf_usdt_specs"
# enum __bpf_usdt_arg_type
_CONSTANT, _REGISTER, _IN_MEMORY = range(3)
_ARGUMENT_FIELDS = ("val_off", "arg_type", "reg_off", "arg_signed", "arg_bitshift")
# The bytes of one argument's description, up to the release of libbpf that changed it.
_FIRST_SIZE, _CHANGED_IN = 16, (1, 7)


def _bits(member: StructMember, number: int) -> int:
    """A number at a member's place, in a struct that is taken as one little-endian number."""
    return (number & (1 << (member.bits or 8 * member.type.size)) - 1) << member.bit_offset


@frozen
class ArgumentsTable:
    """The table's placeholder, and the layout of its entry as the object has it."""

    placeholder: int
    entry_size: int
    count: StructMember
    arguments: StructMember
    argument: Struct

    @classmethod
    def of(cls, table: Table, libbpf_version: tuple[int, int]) -> ArgumentsTable:
        """Raises ProbeError for a layout that is not the installed libbpf's."""
        members = {each.name: each for each in table.value.members()} if isinstance(table.value, Struct) else {}
        arguments = members.get("args")
        argument = arguments.type.element if arguments and isinstance(arguments.type, Array) else None
        if arguments and isinstance(argument, Struct) and "arg_cnt" in members:
            has_fields = all(map(argument.member, _ARGUMENT_FIELDS))
            if has_fields and (argument.size == _FIRST_SIZE or libbpf_version >= _CHANGED_IN):
                return cls(table.placeholder, table.spec.value_size, members["arg_cnt"], arguments, argument)
        version = ".".join(map(str, libbpf_version))
        raise ProbeError(
            Reason.UNSUPPORTED,
            f"the object's layout of USDT arguments (struct __bpf_usdt_arg_spec) is not that of libbpf {version}",
            f"build it with the <bpf/usdt.bpf.h> of libbpf {version}, which is installed here",
        )

    def _argument(self, place: ArgumentPlace) -> int:
        kind = _CONSTANT if place.register is None else _IN_MEMORY if place.is_in_memory else _REGISTER
        numbers = (place.number & U64, kind, place.register or 0, place.signed, 8 * (WORD - place.size))
        members = {each.name: each for each in self.argument.members()}
        return sum(_bits(members[name], number) for name, number in zip(_ARGUMENT_FIELDS, numbers, strict=True))

    def create(self, places: Sequence[ArgumentPlace]) -> Handle:
        """The table for one hook."""
        places = places[: self.arguments.type.size // self.argument.size]
        entry = _bits(self.count, len(places))
        for position, place in enumerate(places):
            entry |= self._argument(place) << self.arguments.bit_offset + 8 * position * self.argument.size
        table = bpf.Map.create(bpf.MapSpec(TABLE_NAME, bpf.MAP_ARRAY, 4, self.entry_size, 1), cpus=1)
        with contextlib.ExitStack() as undo:
            undo.enter_context(table.handle)
            table.update(bytes(4), entry.to_bytes(self.entry_size, "little"))
            undo.pop_all()
        return table.handle
