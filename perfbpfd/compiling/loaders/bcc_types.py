"""The types of a bcc program's keys, values and records, from the BTF that its compiler makes.

BTF has the types of tables, but not those of local variables. So before compiling, each call that submits a
record gets a marker: a typedef for a pointer to the record's type. That changes no instruction.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from perfbpfd.compiling.loaders.tables import Table, for_this_host
from perfbpfd.host.btf import Btf
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.types import Struct, Type, pointed_to

# By the method of a table, the position of the record among its arguments.
_RECORD_POSITIONS = {"perf_submit": 1, "perf_submit_skb": 2, "ringbuf_output": 0, "ringbuf_submit": 0}
_SUBMISSION = re.compile(rf"\b(?P<table>\w+)\s*\.\s*(?P<method>{'|'.join(_RECORD_POSITIONS)})\s*\(")
_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL)
# The variable keeps the typedef in the BTF. It has a section of its own, of which bcc makes no map.
_MARKER = 'typedef typeof(&*({record})) {name}; static {name} {name}_ __attribute__((section("{name}"), used));'
_NO_BTF = "bcc has made no BTF of the program; compile the program into an object instead"


def code_of(text: str) -> str:
    """The text with spaces in the place of its comments and literals."""
    return _COMMENT_OR_LITERAL.sub(lambda found: " " * len(found[0]), text)


def _arguments(code: str, start: int) -> tuple[list[str], int]:
    """The arguments of the call whose first begins at `start`, and where it ends. An unclosed call has none."""
    arguments, depth = [], 0
    for found in re.compile(r"[][(){},]").finditer(code, start):
        if depth == 0 and found[0] in ",)":
            arguments.append(" ".join(code[start : found.start()].split()))
            start = found.end()
            if found[0] == ")":
                return arguments, start
        else:
            depth += (found[0] in "([{") - (found[0] in ")]}")
    return [], start


def _submissions(text: str) -> Iterator[tuple[str, str, int, int]]:
    """For each call that submits a record: its table, its record, and where it begins and ends."""
    code = code_of(text)
    for call in _SUBMISSION.finditer(code):
        arguments, end = _arguments(code, call.end())
        if (position := _RECORD_POSITIONS[call["method"]]) < len(arguments):
            yield call["table"], arguments[position], call.start(), end


def _marker_name(number: int) -> str:
    return f"perfbpfd_record_{number}"


def with_markers(text: str) -> str:
    """The program with a marker at each submission. No line moves."""
    for number, (_, record, start, end) in reversed(list(enumerate(_submissions(text)))):
        marker = _MARKER.format(record=record, name=_marker_name(number))
        text = f"{text[:start]}({{ {marker} {text[start:end]}; }}){text[end:]}"
    return text


def _layout(struct: Struct) -> list[tuple[str, str, int]]:
    return [(member.name, member.type.spelling, member.bit_offset) for member in struct.members()]


def _record_type(name: str, text: str, btf: Btf) -> tuple[Type | None, str]:
    """The type of the records of an output or, if there is no one struct, the remedy."""
    numbers = [number for number, (table, *_) in enumerate(_submissions(text)) if table == name]
    markers = filter(None, (btf.named(_marker_name(number)) for number in numbers))
    structs = [target for marker in markers if isinstance(target := pointed_to(marker), Struct)]
    if not structs:
        return None, "submit a pointer to a struct"
    if any(_layout(each) != _layout(structs[0]) for each in structs):
        return None, "it gets several kinds of struct; give each an output of its own"
    return structs[0], ""


def table_from_bcc(described: dict[str, Any], text: str, btf: Btf | None) -> Table:
    """One table of the program `text`, from what bcc_child.py says of it."""
    fields = (described[field] for field in ("name", "type", "key_size", "value_size", "entries", "flags"))
    spec = for_this_host(bpf.MapSpec(*fields))
    untyped = Table(spec.name, described["placeholder"], spec, None, None, remedy=_NO_BTF)
    if btf is None:
        return untyped
    if untyped.is_output:
        record, remedy = _record_type(spec.name, text, btf)
        return replace(untyped, value=record, remedy=remedy)
    pair = btf.named(f"struct ____btf_map_{spec.name}")
    members = {member.name: member.type for member in pair.members()} if isinstance(pair, Struct) else {}
    return replace(untyped, key=members.get("key"), value=members.get("value"), remedy="use BPF_HASH or BPF_ARRAY")
