"""The tables of an object, with the types that its BTF gives for their keys, values and records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import mismatch
from perfbpfd.compiling.loaders.objects.relocated import RelocatedMap
from perfbpfd.compiling.loaders.tables import Table
from perfbpfd.host.btf import Btf, Global
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.types import BUILTIN_INTS, UINT32, Array, Pointer, Struct, StructMember, Type, pointed_to

_HOW_TO_KEEP_A_TYPE = "a struct is in the BTF only if a global uses it, as in: const struct event *unused;"


def _bare(size: int) -> Type:
    """The type for a key or a value of which only the size is declared."""
    return BUILTIN_INTS.get(f"u{8 * size}") or Array(BUILTIN_INTS["u8"], size, f"u8[{size}]")


def _variable_table(variable: Global, placeholder: int, spec: bpf.MapSpec) -> Table:
    # A member without a name shows its own fields.
    member = StructMember("" if isinstance(variable.type, Struct) else "value", variable.type, 8 * variable.offset)
    section = Struct("", spec.value_size, spec.name, lambda: [member])
    # A static variable inside a function has that function's name before its own.
    return Table(
        variable.name.rpartition(".")[2], placeholder, spec, UINT32, section, is_variable=True, names_enums=True
    )


def _marked_structs(variables: Sequence[Global]) -> list[Struct]:
    """The structs that the object keeps in its BTF on purpose, through a pointer or a variable called unused."""
    marks = [each.type for each in variables if isinstance(each.type, Pointer) or "unused" in each.name]
    return list({each.name: each for each in map(pointed_to, marks) if isinstance(each, Struct)}.values())


def _named_struct(name: str, output: str, btf: Btf) -> Struct:
    found = btf.named(name)
    if not isinstance(found, Struct):
        raise mismatch(f'the object has no struct "{name}" for the records of {output}', _HOW_TO_KEEP_A_TYPE)
    return found


def tables_of(
    maps: Sequence[RelocatedMap], specs: Mapping[int, bpf.MapSpec], btf: Btf, record_types: Mapping[str, str]
) -> Iterator[Table]:
    """A table for each map and each global variable. `record_types` has the structs that `events` names."""
    declarations = {each.name: each.type for each in btf.variables(".maps")}
    marked = _marked_structs([variable for each in maps if each.section for variable in btf.variables(each.section)])
    outputs = sum(each.spec.type in bpf.OUTPUTS for each in maps)
    for placeholder, each in enumerate(maps):
        name, spec = each.spec.name, specs[placeholder]
        if each.section:
            yield from (_variable_table(variable, placeholder, spec) for variable in btf.variables(each.section))
            continue
        declaration = declarations.get(name)
        members = declaration.members() if isinstance(declaration, Struct) else ()
        declared = {member.name: pointed_to(member.type) for member in members}
        key, value = declared.get("key", _bare(spec.key_size)), declared.get("value", _bare(spec.value_size))
        table = Table(name, placeholder, spec, key, value, names_enums=True)
        if not table.is_output:
            yield table
        elif name in record_types:
            yield replace(table, value=_named_struct(record_types[name], name, btf))
        elif not isinstance(value, Struct):
            only_one = marked[0] if len(marked) == outputs == 1 else None
            yield replace(table, value=only_one, remedy=f"name it, as in events: {{{name}: STRUCT}}")
        else:
            yield table
