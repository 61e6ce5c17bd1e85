"""What the kernel reports about a loaded BPF program."""

from __future__ import annotations

from ctypes import addressof, sizeof

from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import from_c
from perfbpfd.kernel import bpf
from perfbpfd.kernel.bpf_structs import FuncInfo, ProgInfo
from perfbpfd.kernel.structs import u8, u32, u64
from perfbpfd.kernel.syscalls import Handle

# The names in enum bpf_prog_type, in its order.
TYPE_NAMES = """unspec socket_filter kprobe sched_cls sched_act tracepoint xdp perf_event cgroup_skb cgroup_sock
lwt_in lwt_out lwt_xmit sock_ops sk_skb cgroup_device sk_msg raw_tracepoint cgroup_sock_addr lwt_seg6local
lirc_mode2 sk_reuseport flow_dissector cgroup_sysctl raw_tracepoint_writable cgroup_sockopt tracing
struct_ops ext lsm sk_lookup syscall netfilter""".split()  # noqa: SIM905
_Tag = u8 * 8


@frozen
class Statistics:
    """A program's runs, which are counted only while statistics are enabled, and the hits that it was skipped for."""

    program_id: int
    run_time_ns: int
    runs: int
    misses: int


@frozen
class ProgramInfo:
    """A program's description. The last four fields have an item per subprogram; the kernel may hide addresses."""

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
    info = bpf.fill_info(program, ProgInfo())
    return Statistics(info.id, run_time_ns=info.run_time_ns, runs=info.run_cnt, misses=info.recursion_misses)


def program_info(program: Handle) -> ProgramInfo:
    """Describe a program. This asks the kernel twice: first for the lengths of the arrays, then for their items."""
    info = bpf.fill_info(program, ProgInfo())
    map_ids = (u32 * info.nr_map_ids)()
    addresses = (u64 * info.nr_jited_ksyms)()
    lengths = (u32 * info.nr_jited_func_lens)()
    functions = (FuncInfo * info.nr_func_info)()
    tags = (_Tag * info.nr_prog_tags)()
    request = ProgInfo(
        nr_map_ids=len(map_ids),
        map_ids=addressof(map_ids),
        nr_jited_ksyms=len(addresses),
        jited_ksyms=addressof(addresses),
        nr_jited_func_lens=len(lengths),
        jited_func_lens=addressof(lengths),
        nr_func_info=len(functions),
        func_info=addressof(functions),
        func_info_rec_size=sizeof(FuncInfo),
        nr_prog_tags=len(tags),
        prog_tags=addressof(tags),
    )
    bpf.fill_info(program, request)
    return ProgramInfo(
        id=info.id,
        type=TYPE_NAMES[info.type] if info.type < len(TYPE_NAMES) else str(info.type),
        name=from_c(info.name),
        tag=bytes(info.tag).hex(),
        btf_id=info.btf_id,
        map_ids=tuple(map_ids),
        addresses=tuple(addresses),
        lengths=tuple(lengths),
        function_type_ids=tuple(function.type_id for function in functions),
        tags=tuple(bytes(tag) for tag in tags),
    )
