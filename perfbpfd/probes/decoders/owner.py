"""cgroup(), unit(), pod() and their like: who owns a task, a socket, a page, a bio or a cgroup.

The key holds the cgroup's id. The program writes down the path when it first meets an id,
so the name is known even if the cgroup is gone before anybody looks.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from perfbpfd.base.errors import mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.page import head_of
from perfbpfd.probes.decoders.string import ANY_STRING, STRING_TYPE, Text
from perfbpfd.probes.language import cgroups, nodes, pods
from perfbpfd.probes.language.access import Types, member, offset_of, struct_named
from perfbpfd.probes.language.nodes import Operation, Operator
from perfbpfd.probes.language.types import UINT64, Struct, pointed_to, pointer_to
from perfbpfd.probes.language.values import Names, Printer, Shown, Topic, Value

# The members that lead from each kind of struct to its cgroup.
_ROUTES = {
    "cgroup": (),
    "task_struct": ("cgroups", "dfl_cgrp"),
    "css_set": ("dfl_cgrp",),
}
_UNKNOWN = "[unknown]"
# The lowest bits of a page's memcg_data, which are set if the kernel uses the page for itself.
_MEMCG_FLAGS = 3
_CONTAINER = re.compile(r"(?:^|/)(?![\w-]*conmon-)(?:[\w.:-]*[-:])?([0-9a-f]{64})(?:\.scope)?(?=/|$)")
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})")


def _last_match(pattern: re.Pattern[str], path: str) -> str:
    matches: list[str] = pattern.findall(path)
    return matches[-1] if matches else ""


@frozen
class Cgroup(Printer):
    """Prints a cgroup's id as its path. Subclasses print a part of that."""

    kind = "cgroup"
    may_wait = True
    why_not_comparable = (
        "a container, or the id of a pod, cannot be compared by name",
        'compare pod or namespace, or the path: cgroup ~ "/kubepods.slice/*"',
    )

    def is_gone(self, raw: int, names: Names) -> bool:
        return not names.has_cgroup(raw)

    def show(self, raw: int, names: Names) -> Shown:
        path = names.cgroup(raw)
        return _UNKNOWN if path is None else self.part(path)

    def part(self, path: str) -> str:
        """What to print of the path."""
        return path


@frozen
class Unit(Cgroup):
    kind = "unit"

    def part(self, path: str) -> str:
        return cgroups.unit_of(path)


@frozen
class ContainerId(Cgroup):
    kind = "container"

    def part(self, path: str) -> str:
        return _last_match(_CONTAINER, path)


@frozen
class PodUid(Cgroup):
    kind = "pod"

    def part(self, path: str) -> str:
        return _last_match(_POD, path).replace("_", "-")


@frozen
class PodName(Cgroup):
    """Prints the name of a cgroup's pod, or nothing outside one. Subclasses print the other names of Kubernetes."""

    kind = "pod_name"
    topic = Topic.PODS

    def show(self, raw: int, names: Names) -> Shown:
        path = names.cgroup(raw)
        if path is None:
            return _UNKNOWN
        uid = PodUid().part(path)
        name = self.name_in_pod(uid, path, names) if uid else ""
        return _UNKNOWN if name is None else name

    def name_in_pod(self, uid: str, path: str, names: Names) -> str | None:
        _, name = names.pod(uid) or (None, None)
        return name


@frozen
class Namespace(PodName):
    kind = "namespace"

    def name_in_pod(self, uid: str, path: str, names: Names) -> str | None:
        namespace, _ = names.pod(uid) or (None, None)
        return namespace


@frozen
class ContainerName(PodName):
    kind = "container_name"

    def name_in_pod(self, uid: str, path: str, names: Names) -> str | None:
        container_id = ContainerId().part(path)
        return container_id and names.container(uid, container_id)


@frozen
class CgroupPath(Text):
    """A cgroup's path as a string. A constant may spell it as the file system does, or without its outer slashes."""

    kind = "cgroup_path"

    def encode(self, word: str) -> bytes:
        return super().encode(cgroups.from_root(word.rstrip("/")))

    def encode_prefix(self, word: str) -> bytes:
        return super().encode(cgroups.from_root(word)).removesuffix(b"\0")


def _cgroup_of(types: Types, value: Value) -> Value:
    """The `struct cgroup` that owns a task, a socket, a page, a bio or a controller's state."""
    holder = pointed_to(value.type)
    if isinstance(holder, Struct):
        if holder.name in _ROUTES:
            for name in _ROUTES[holder.name]:
                value = member(value, name)
            return value
        if holder.name == "sock":
            return _cgroup_of_socket(holder, value)
        if holder.name in ("page", "folio"):
            return _cgroup_of(types, _memcg_of_page(types, value))
        if holder.name == "bio":
            return _cgroup_of(types, member(member(value, "bi_blkg"), "blkcg"))
        if holder.member("css"):
            return _cgroup_of_controller(member(value, "css"))
        if holder.name == "cgroup_subsys_state":
            return _cgroup_of_controller(value)
    raise mismatch(
        f"a value of type {value.type.spelling} has no owner",
        "give a pointer to a task, a socket, a page, a bio, a cgroup, or a controller's state such as a mem_cgroup",
    )


def _cgroup_of_socket(holder: Struct, value: Value) -> Value:
    """The cgroup that opened a socket or its listener. For systemd's own, it is that of the task that accepted it.

    A listener that systemd has opened for a service belongs to a socket unit, or to init.scope right below the root.
    The kernel charges a connection's memory to whoever accepts it.
    """
    socket = Value(value.type, nodes.Bound())
    opener = member(member(socket, "sk_cgrp_data"), "cgroup")
    if not holder.member("sk_memcg"):
        return Value(opener.type, nodes.Let(value.word, opener.word))
    memcg = member(socket, "sk_memcg")
    charged = member(member(memcg, "css"), "cgroup")
    suffix = nodes.shift_right(nodes.NameEnding(member(member(opener, "kn"), "name").word), 8)
    is_socket_unit = nodes.equals(suffix, int.from_bytes(b".socket", "little"))
    is_charged = memcg.word
    is_charged_to_another = Operation(Operator.XOR, charged.word, opener.word)
    is_charged_below_a_slice = Operation(Operator.LESS, nodes.Literal(1), member(charged, "level").word)
    is_in_unified_hierarchy = nodes.equals(member(member(charged, "root"), "hierarchy_id").word, 0)
    is_opened_by_systemd = Operation(Operator.OR, is_socket_unit, nodes.equals(member(opener, "level").word, 1))
    # Each is read only if those before it hold.
    conditions = (
        is_charged,
        is_charged_to_another,
        is_charged_below_a_slice,
        is_in_unified_hierarchy,
        is_opened_by_systemd,
    )
    owner = charged.word
    for condition in reversed(conditions):
        owner = nodes.Choice(condition, owner, opener.word)
    return Value(opener.type, nodes.Let(value.word, owner))


def _memcg_of_page(types: Types, value: Value) -> Value:
    """The mem_cgroup to which a page of a file or of a process is charged. It fails for any other page."""
    head = Value(pointer_to(struct_named(types, "page")), head_of(types, value.word))
    owner = nodes.Let(
        member(head, "memcg_data").word, nodes.FailUnlessZero(nodes.masked(nodes.Bound(), _MEMCG_FLAGS), nodes.Bound())
    )
    # Since each node has its own obj_cgroup, all pages point to one of those.
    if struct_named(types, "mem_cgroup_per_node").member("objcg"):
        return member(Value(pointer_to(struct_named(types, "obj_cgroup")), owner), "memcg")
    return Value(pointer_to(struct_named(types, "mem_cgroup")), owner)


def _cgroup_of_controller(state: Value) -> Value:
    """A controller on a v1 hierarchy has ids of its own, which mean nothing in the unified one, so that read fails."""
    cgroup = member(state, "cgroup")
    hierarchy = member(member(Value(cgroup.type, nodes.Bound()), "root"), "hierarchy_id")
    return Value(cgroup.type, nodes.Let(cgroup.word, nodes.FailUnlessZero(hierarchy.word, nodes.Bound())))


@frozen
class _Capture:
    """Captures a cgroup's id. If programs know the name too, `text` prints it and `address_of` says where it is."""

    text: Text | None = None
    address_of: Callable[[nodes.KernfsNode], nodes.Word] = nodes.CgroupNames

    def __call__(self, types: Types, value: Value) -> Value:
        cgroup = nodes.KernfsNode(
            member(_cgroup_of(types, value), "kn").word,
            id_offset=offset_of(types, "kernfs_node", "id"),
            parent_offset=offset_of(types, "kernfs_node", "parent", "__parent"),
            name_offset=offset_of(types, "kernfs_node", "name"),
        )
        as_text = None
        if self.text:
            as_text = Value(STRING_TYPE, nodes.LoadString(0, self.address_of(cgroup)), self.text)
        return Value(UINT64, nodes.CgroupId(cgroup), as_text=as_text)


def cgroup_id(types: Types, value: Value) -> nodes.Word:
    """The id of the cgroup that owns something. Reading it writes down the cgroup's names."""
    return _Capture()(types, value).word


def _decoder(name: str, printer: Cgroup, capture: _Capture) -> Decoder:
    as_text = replace(ANY_STRING, printer=capture.text) if capture.text else None
    return Decoder(name, printer, capture, any_result=Value(UINT64, nodes.Literal(0), as_text=as_text))


DECODERS = [
    _decoder("cgroup", Cgroup(), _Capture(CgroupPath())),
    _decoder("unit", Unit(), _Capture(Text(), lambda cgroup: nodes.plus(nodes.CgroupNames(cgroup), cgroups.PATH_SIZE))),
    _decoder("container_id", ContainerId(), _Capture()),
    _decoder("pod_uid", PodUid(), _Capture()),
    _decoder("namespace", Namespace(), _Capture(Text(), lambda cgroup: nodes.PodText(cgroup, 0))),
    _decoder("pod", PodName(), _Capture(Text(), lambda cgroup: nodes.PodText(cgroup, pods.NAMESPACE_SIZE))),
    _decoder("container", ContainerName(), _Capture()),
]
