"""Where the bytes of sockets pass in the kernel, and where that keeps what the hooks of `request` read."""

from __future__ import annotations

from typing import NamedTuple

from perfbpfd.probes.decoders.sockets import is_unix, sock_behind, was_accepted
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, Types, load, member, offset_of, struct_named
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Choice, Literal, Load, Operation, Operator
from perfbpfd.probes.language.types import UINT64, pointer_to
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.terms import TERMS

# Among the positions of a function's arguments.
RESULT = -1
# As in the prelude's requests/connections.h.
_SERVER, _CLIENT, _EITHER = map(Literal, range(3))
# No kind of iov_iter has this number.
_NO_SUCH_KIND = 255
_SIGN_OF_32_BITS = 1 << 31


class SocketHook(NamedTuple):
    """A function of the kernel's, the macro of the prelude's requests/hooks.h for it, and that macro's arguments."""

    function: str
    macro: str
    arguments: tuple[int, ...]
    # Only some kernels have the function, or the feature that it belongs to.
    may_be_absent: bool = False


STREAM_HOOKS = (
    SocketHook("tcp_sendmsg", "TCP_SEND_ENTRY", (0, 1, 2)),
    SocketHook("tcp_sendmsg", "TCP_SEND_EXIT", (0, 1, 2, RESULT)),
    SocketHook("tcp_sendpage", "TCP_SEND_PAGE", (0, RESULT), may_be_absent=True),
    SocketHook("skb_copy_datagram_iter", "TCP_RECEIVE", (0, 1, 2, 3, RESULT)),
    SocketHook("tcp_splice_read", "TCP_SPLICE", (0, RESULT)),
    SocketHook("mptcp_sendmsg", "MULTIPATH_SEND", (0,), may_be_absent=True),
    SocketHook("inet_release", "CLOSE_SOCKET", (0,)),
    SocketHook("unix_stream_sendmsg", "UNIX_SEND_ENTRY", (0, 1, 2)),
    SocketHook("unix_stream_sendmsg", "UNIX_SEND_EXIT", (0, 1, 2, RESULT)),
    SocketHook("unix_stream_sendpage", "UNIX_SEND_PAGE", (0, RESULT), may_be_absent=True),
    SocketHook("unix_stream_read_actor", "UNIX_RECEIVE", (3, RESULT)),
    SocketHook("unix_stream_splice_actor", "UNIX_SPLICE", (3, RESULT)),
    SocketHook("unix_release", "CLOSE_SOCKET", (0,)),
)
# A kernel skips a program only while another run of it is preempted. Then this notices a read that has passed unseen.
HOOK_IF_PREEMPTIBLE = SocketHook("unix_stream_read_actor", "UNIX_RECEIVE_ENTRY", (3,))
DATAGRAM_HOOKS = (
    SocketHook("ip_send_skb", "UDP4_SEND", (1,)),
    SocketHook("ip6_send_skb", "UDP6_SEND", (0,), may_be_absent=True),
    SocketHook("udp_recvmsg", "UDP_RECEIVE", (0, 1, 2, 3, RESULT)),
    SocketHook("udpv6_recvmsg", "UDP_RECEIVE", (0, 1, 2, 3, RESULT), may_be_absent=True),
)
# By the name that the prelude has for each: a struct, and the names that its member has had.
_MEMBERS = {
    "SK_STATE": ("sock_common", "skc_state"),
    "SK_HASH": ("sock_common", "skc_hash"),
    "SK_PORT": ("sock_common", "skc_num"),
    "SK_TYPE": ("sock", "sk_type"),
    "SK_BACKLOG": ("sock", "sk_max_ack_backlog"),
    "SK_PROTOCOL": ("sock", "sk_protocol"),
    "SK_SHUTDOWN": ("sock", "sk_shutdown"),
    "TCP_SENT": ("tcp_sock", "write_seq"),
    "TCP_READ": ("tcp_sock", "copied_seq"),
    "SOCKET_SK": ("socket", "sk"),
    "SOCKET_FILE": ("socket", "file"),
    "FILE_INODE": ("file", "f_inode"),
    "INODE_NUMBER": ("inode", "i_ino"),
    "MESSAGE_NAME": ("msghdr", "msg_name"),
    "MESSAGE_ITER": ("msghdr", "msg_iter"),
    "ITER_KIND": ("iov_iter", "iter_type"),
    "ITER_MEMORY": ("iov_iter", "__iov", "iov"),
    "ITER_OFFSET": ("iov_iter", "iov_offset"),
    "ITER_COUNT": ("iov_iter", "count"),
    "SKB_SK": ("sk_buff", "sk"),
    "SKB_CONTROL": ("sk_buff", "cb"),
    "SKB_PACKET_TYPE": ("sk_buff", "pkt_type"),
    "SKB_HEAD": ("sk_buff", "head"),
    "SKB_TAIL": ("sk_buff", "tail"),
    "SKB_NETWORK": ("sk_buff", "network_header"),
    "SKB_TRANSPORT": ("sk_buff", "transport_header"),
    "READING_SOCKET": ("unix_stream_read_state", "socket"),
    "READING_MESSAGE": ("unix_stream_read_state", "msg"),
    "READING_FLAGS": ("unix_stream_read_state", "flags"),
}


def _unread_offset(types: Types) -> int:
    return offset_of(types, "sock", "sk_receive_queue") + offset_of(types, "sk_buff_head", "qlen")


def kernel_constants(types: Types) -> dict[str, int]:
    """What the prelude's macros need to know of this kernel."""
    offsets = {f"AT_{name}": offset_of(types, *member) for name, member in _MEMBERS.items()}
    kinds = {"ITER_IN_ONE_PIECE": types.enumerator("ITER_UBUF"), "ITER_IN_SEGMENTS": types.enumerator("ITER_IOVEC")}
    numbers = {name: _NO_SUCH_KIND if kind is None else kind for name, kind in kinds.items()}
    return {**offsets, "AT_SK_UNREAD": _unread_offset(types), **numbers}


def description(types: Types, sk: nodes.Word) -> dict[str, nodes.Word]:
    """What the members of the prelude's struct work say of a socket, which may be NULL."""

    def field(struct: str, name: str, size: int = 4, holder: nodes.Word | None = None) -> nodes.Word:
        return Load(nodes.plus(holder or Bound(), offset_of(types, struct, name)), size)

    def by_kind(of_tcp: nodes.Word, of_unix: nodes.Word, otherwise: nodes.Word) -> nodes.Word:
        return nodes.Let(sk, Choice(Bound(), Choice(is_unix(types), of_unix, of_tcp), otherwise))

    def difference(first: str, second: str) -> nodes.Word:
        return Operation(Operator.XOR, field("tcp_sock", first), field("tcp_sock", second))

    # A Unix socket that was accepted shares its listener's name. The ends of a socketpair have none.
    name = field("unix_sock", "addr", WORD)
    peers_name = field("unix_sock", "addr", WORD, holder=field("unix_sock", "peer", WORD))
    is_shared = Operation(Operator.LESS, Literal(1), field("unix_address", "refcnt", holder=name))
    if_named = Choice(is_shared, _SERVER, Choice(peers_name, _CLIENT, _SERVER))
    unix_side = Choice(name, if_named, Choice(peers_name, _CLIENT, _EITHER))
    in_flight = Operation(Operator.OR, difference("write_seq", "snd_una"), difference("rcv_nxt", "copied_seq"))
    # Both times count ticks of the kernel's clock.
    acknowledging = member(Value(pointer_to(struct_named(types, "inet_connection_sock")), Bound()), "icsk_ack")
    received_later_by = Operation(
        Operator.SUBTRACT, member(acknowledging, "lrcvtime").word, field("tcp_sock", "lsndtime")
    )
    has_sent_last = Operation(Operator.AND, received_later_by, Literal(_SIGN_OF_32_BITS))
    awaits_answer = Choice(field("tcp_sock", "data_segs_out"), has_sent_last, Literal(0))
    unread = Load(nodes.plus(Bound(), _unread_offset(types)), 4)
    file, nothing = field("socket", "file", WORD, holder=field("sock", "sk_socket", WORD)), Literal(0)
    return {
        "other.ends.side": by_kind(nodes.equals(was_accepted(types), 0), unix_side, _EITHER),
        "other.ends.local_port": by_kind(nodes.SwapBytes16(field("inet_sock", "inet_sport", 2)), nothing, nothing),
        "other.ends.peer_port": by_kind(nodes.SwapBytes16(field("sock_common", "skc_dport", 2)), nothing, nothing),
        "is_quiet": nodes.equals(by_kind(Operation(Operator.OR, in_flight, awaits_answer), unread, nothing), 0),
        "has_received": by_kind(field("tcp_sock", "data_segs_in"), Literal(1), nothing),
        "is_the_kernels": by_kind(nodes.equals(file, 0), nothing, nothing),
    }


def _file_of(descriptor: Operand, types: Types) -> Value:
    files = member(member(member(TERMS["task"](types), "files"), "fdt"), "fd")
    offset = nodes.shift_left(nodes.Narrow(descriptor(types).word, 4, signed=False), 3)
    return load(Operation(Operator.ADD, files.word, offset), pointer_to(struct_named(types, "file")))


def socket_of(descriptor: Operand, types: Types) -> Value:
    """The struct sock behind one of the running task's descriptors, or 0 if that is no socket."""
    return sock_behind(types, _file_of(descriptor, types))


def identity_of(descriptor: Operand, types: Types) -> Value:
    """What tells that socket from an earlier one at its address, as the hooks in the kernel have it."""
    of_tcp = Load(nodes.plus(Bound(), offset_of(types, "sock_common", "skc_hash")), 4)
    inode = nodes.Narrow(member(member(_file_of(descriptor, types), "f_inode"), "i_ino").word, 4, signed=False)
    return Value(UINT64, nodes.Let(socket_of(descriptor, types).word, Choice(is_unix(types), inode, of_tcp)))
