"""peer_unit(): the unit at the far end of a TCP or Unix socket, where that is on this host."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders import owner
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.sockets import is_unix, sock_of
from perfbpfd.probes.decoders.string import ANY_STRING, STRING_TYPE, Text
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member, offset_of, struct_named
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Choice, Literal, Load
from perfbpfd.probes.language.types import UINT64, pointer_to
from perfbpfd.probes.language.values import Names, Shown, Value


@frozen
class PeerUnit(owner.Unit):
    """The id 0 stands for an end that is elsewhere."""

    kind = "peer_unit"

    def is_gone(self, raw: int, names: Names) -> bool:
        return bool(raw) and super().is_gone(raw, names)

    def show(self, raw: int, names: Names) -> Shown:
        return super().show(raw, names) if raw else ""


def _of_unix_socket(types: Types, sk: Value) -> nodes.Word:
    """The cgroup of the process that has connected, or that has begun to listen. Its struct pid leads to its task."""
    task = nodes.plus(Bound(), -offset_of(types, "task_struct", "pid_links"))
    cgroup = owner.cgroup_id(types, Value(pointer_to(struct_named(types, "task_struct")), task))
    link = Load(nodes.plus(Bound(), offset_of(types, "pid", "tasks")), WORD)
    of_process = nodes.Let(link, Choice(Bound(), cgroup, Literal(0)))
    return nodes.Let(member(sk, "sk_peer_pid").word, Choice(Bound(), of_process, Literal(0)))


def _capture(types: Types, value: Value) -> Value:
    sk = Value(pointer_to(struct_named(types, "sock")), Bound())
    cgroup = nodes.Let(sock_of(value), Choice(is_unix(types), _of_unix_socket(types, sk), nodes.FarCgroup(Bound())))
    return Value(UINT64, cgroup, as_text=Value(STRING_TYPE, nodes.LoadString(0, nodes.UnitOf(cgroup)), Text()))


_ANY_UNIT = Value(UINT64, Literal(0), as_text=Value(STRING_TYPE, ANY_STRING.node, Text()))
DECODERS = [Decoder("peer_unit", PeerUnit(), _capture, reads_memory=True, any_result=_ANY_UNIT)]
