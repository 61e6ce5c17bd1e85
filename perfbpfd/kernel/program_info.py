"""struct bpf_prog_info."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass

from perfbpfd.base.text import from_c
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle

_SIZE = 232
_TYPES = """unspec socket_filter kprobe sched_cls sched_act tracepoint xdp perf_event cgroup_skb cgroup_sock
lwt_in lwt_out lwt_xmit sock_ops sk_skb cgroup_device sk_msg raw_tracepoint cgroup_sock_addr lwt_seg6local
lirc_mode2 sk_reuseport flow_dissector cgroup_sysctl raw_tracepoint_writable cgroup_sockopt tracing
struct_ops ext lsm sk_lookup syscall netfilter""".split()  # noqa: SIM905
# For each array: where its count is, where its pointer goes, and its item.
_ARRAYS = {
    "map_ids": (52, 56, "I"),
    "addresses": (104, 112, "Q"),
    "lengths": (108, 120, "I"),
    "functions": (144, 136, "4xI"),
    "tags": (180, 184, "8s"),
}


@dataclass(frozen=True)
class Statistics:
    run_time_ns: int
    runs: int
    misses: int


@dataclass(frozen=True)
class ProgramInfo:
    """The last four have an item for each subprogram. The kernel may hide addresses."""

    id: int
    type: str
    name: str
    tag: str
    btf_id: int
    map_ids: tuple[int, ...]
    addresses: tuple[int, ...]
    lengths: tuple[int, ...]
    function_type_ids: tuple[int, ...]
    tags: tuple[bytes, ...]


def statistics(program: Handle) -> Statistics:
    info = bpf.object_info(program, bytes(_SIZE)).ljust(_SIZE, b"\0")
    return Statistics(*struct.unpack_from("=3Q", info, 192))


def program_info(program: Handle) -> ProgramInfo:
    counts = bpf.object_info(program, bytes(_SIZE)).ljust(_SIZE, b"\0")
    request = bytearray(_SIZE)
    struct.pack_into("=I", request, 132, 8)  # func_info_rec_size
    buffers = {}
    for name, (count_at, pointer_at, item) in _ARRAYS.items():
        count = struct.unpack_from("=I", counts, count_at)[0]
        buffers[name] = bpf.buffer(count * struct.calcsize("=" + item))
        struct.pack_into("=I", request, count_at, count)
        struct.pack_into("=Q", request, pointer_at, ctypes.addressof(buffers[name]))
    bpf.object_info(program, bytes(request))
    arrays = (
        tuple(row[0] for row in struct.iter_unpack("=" + _ARRAYS[name][2], content.raw))
        for name, content in buffers.items()
    )
    type_, program_id, tag = struct.unpack_from("=II8s", counts)
    type_name = _TYPES[type_] if type_ < len(_TYPES) else str(type_)
    btf_id = struct.unpack_from("=I", counts, 128)[0]
    return ProgramInfo(program_id, type_name, from_c(counts[64:80]), tag.hex(), btf_id, *arrays)
