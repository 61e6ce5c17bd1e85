"""cgroup(), unit(), container_id() and pod_uid(): who owns a task, a socket or a cgroup.

The key holds the cgroup's id. The program writes down the path when it first meets an id,
so the name is known even if the cgroup is gone before anybody looks.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from perfbpfd.base.errors import mismatch
from perfbpfd.decoders.base import Decoder
from perfbpfd.decoders.string import STRING, STRING_TYPE
from perfbpfd.language.code import Code
from perfbpfd.language.types import UINT64, Pointer, Struct
from perfbpfd.language.values import Names, Printer, Shown, Value, any_fault

# The way from each kind of struct to a cgroup or to a controller's state.
_ROUTES = {
    "cgroup": (),
    "task_struct": ("cgroups", "dfl_cgrp"),
    "css_set": ("dfl_cgrp",),
    "sock": ("sk_cgrp_data", "cgroup"),
}
# Where struct cgroup_name of prelude.h keeps the unit.
_UNIT_OFFSET = 768
_CONTAINER = re.compile(r"(?:^|/)(?![\w-]*conmon-)(?:[\w.:-]*[-:])?([0-9a-f]{64})(?:\.scope)?(?=/|$)")
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})")


@dataclass(frozen=True)
class Cgroup(Printer):
    kind = "cgroup"
    may_wait = True

    def is_gone(self, raw: int, names: Names) -> bool:
        return not names.has_cgroup(raw)

    def show(self, raw: int, names: Names) -> Shown:
        path = names.cgroup(raw)
        return "[unknown]" if path is None else self.part(path)

    def part(self, path: str) -> str:
        return path


@dataclass(frozen=True)
class Unit(Cgroup):
    kind = "unit"

    def part(self, path: str) -> str:
        first = next((name for name in path.split("/") if name and not name.endswith(".slice")), "")
        return first if first.endswith((".service", ".scope", ".socket", ".mount", ".swap")) else ""


@dataclass(frozen=True)
class Container(Cgroup):
    kind = "container"

    def part(self, path: str) -> str:
        return str("".join(_CONTAINER.findall(path)[-1:]))


@dataclass(frozen=True)
class Pod(Cgroup):
    kind = "pod"

    def part(self, path: str) -> str:
        return str("".join(_POD.findall(path)[-1:])).replace("_", "-")


def _cgroup_of(code: Code, value: Value) -> Value:
    holder = value.type.target if isinstance(value.type, Pointer) else value.type
    if isinstance(holder, Struct) and holder.name in _ROUTES:
        for name in _ROUTES[holder.name]:
            value = code.member(value, name)
        return value
    if isinstance(holder, Struct) and (holder.name == "cgroup_subsys_state" or holder.member("css")):
        cgroup = code.member(code.member(value, "css") if holder.member("css") else value, "cgroup")
        # A controller on a v1 hierarchy has ids of its own, which mean nothing in the unified one.
        hierarchy = code.member(code.member(cgroup, "root"), "hierarchy_id")
        return Value(cgroup.type, cgroup.code, any_fault(hierarchy.fault, f"-{hierarchy.code}"))
    raise mismatch(
        f"a value of type {value.type.spelling} has no owner",
        "give a pointer to a task, a socket, a cgroup, or a controller's state such as a mem_cgroup",
    )


def _decoder(name: str, printer: Cgroup, text_offset: int | None = None) -> Decoder:
    def capture(code: Code, value: Value) -> Value:
        node = code.member(_cgroup_of(code, value), "kn")
        cgroup_id = code.member(node, "id")
        offsets = code.offset("kernfs_node", "parent", "__parent"), code.offset("kernfs_node", "name")
        code.uses_cgroups = True
        lookup = f"CGROUP_NAME({node.code}, {cgroup_id.code}, {cgroup_id.fault}, {offsets[0]}, {offsets[1]})"
        entry = code.let(lookup)

        def as_text() -> Value:
            return STRING.apply(code, Value(STRING_TYPE, code.let(f"PLAIN({entry}) + {text_offset}"), cgroup_id.fault))

        return Value(UINT64, cgroup_id.code, cgroup_id.fault, as_text=None if text_offset is None else as_text)

    return Decoder(name, printer, capture)


DECODERS = [
    _decoder("cgroup", Cgroup(), 0),
    _decoder("unit", Unit(), _UNIT_OFFSET),
    _decoder("container_id", Container()),
    _decoder("pod_uid", Pod()),
]
