"""`connection`: each TCP connection once, as it is established or, if it is open already, as the probe attaches."""

from __future__ import annotations

import socket
from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.kernel import bpf
from perfbpfd.kernel.bpf_structs import IteratedTasks
from perfbpfd.probes.decoders.sockets import sock_behind
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member, offset_of, struct_named
from perfbpfd.probes.language.nodes import Bound, Choice, Literal, Operation, Operator
from perfbpfd.probes.language.types import UINT64, pointer_to
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import AttachPoint, Matches, Site, Source, Wanted, fixed
from perfbpfd.probes.sources.rawtracepoint import RawTracepoint

_ITERATOR = "bpf_iter_task_file"
# TCP's states, by their numbers in the kernel. Those from ESTABLISHED to CLOSING are open, but for these.
_ESTABLISHED, _CLOSING = 1, 11
_NOT_OPEN = {"SYN_SENT": 2, "SYN_RECV": 3, "CLOSE": 7, "LISTEN": 10}
_OPEN_STATES = sum(1 << state for state in range(_ESTABLISHED, _CLOSING + 1) if state not in _NOT_OPEN.values())


def _is_tcp(sk: Value) -> nodes.Word:
    """A raw socket may have that protocol too."""
    is_stream = nodes.equals(member(sk, "sk_type").word, socket.SOCK_STREAM)
    return Choice(nodes.equals(member(sk, "sk_protocol").word, socket.IPPROTO_TCP), is_stream, Literal(0))


def _when_established(facts: Facts, types: Types) -> Site:
    [site] = RawTracepoint().find("inet_sock_set_state", facts, Wanted()).sites
    sk, state = (site.arguments[name](types) for name in ("sk", "newstate"))
    guard = Choice(nodes.equals(state.word, _ESTABLISHED), _is_tcp(sk), Literal(0))
    plain = Value(pointer_to(struct_named(types, "sock")), sk.word)
    return replace(site, arguments={"sk": fixed(plain)}, positional=(), guard=fixed(Value(UINT64, guard)))


def _when_found_open(facts: Facts, types: Types) -> Site:
    """The kernel's walk over all open files. A socket that several processes share comes once for each."""
    btf = facts.btf()
    if not (btf and (btf_id := btf.find(_ITERATOR, FUNC))):
        raise ProbeError(Reason.UNSUPPORTED, "this kernel cannot list the connections that are open; that takes BTF")
    point = AttachPoint(
        "open files",
        bpf.PROG_TRACING,
        open_link=lambda program: bpf.link_iterator(program, IteratedTasks()),
        attach_type=bpf.TRACE_ITER,
        btf_id=btf_id,
        counts_misses=True,
        is_never_skipped=True,
    )
    file = nodes.ContextPointer(offset_of(types, "bpf_iter__task_file", "file"))
    sk = sock_behind(types, Value(pointer_to(struct_named(types, "file")), file))
    bound = Value(sk.type, Bound())
    state = nodes.masked(member(member(bound, "__sk_common"), "skc_state").word, 63)
    is_open = nodes.masked(Operation(Operator.SHIFT_RIGHT, Literal(_OPEN_STATES), state), 1)
    guard = nodes.Let(sk.word, Choice(Bound(), Choice(_is_tcp(bound), is_open, Literal(0)), Literal(0)))
    return Site("already_open", point, arguments={"sk": fixed(sk)}, guard=fixed(Value(UINT64, guard)))


def connection_sites(facts: Facts) -> list[Site]:
    """The sites at which each TCP connection is met."""
    types = KernelTypes(facts)
    return [_when_established(facts, types), _when_found_open(facts, types)]


class Connection(Source):
    name = "connection"
    help = "Each TCP connection, as it is established or as the probe finds it open"
    terms = frozenset({"args"})
    walks_what_exists = True

    def target(self) -> shapes.Shape:
        return shapes.choice("tcp")

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        return Matches([replace(site, signature="a connection, with sk") for site in connection_sites(facts)])


SOURCES = [Connection()]
