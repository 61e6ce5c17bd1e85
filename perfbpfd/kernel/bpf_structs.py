"""The structs of bpf(2), from <linux/bpf.h>. A field that points to memory is a u64 that holds the address.

Each command takes its own member of `union bpf_attr`, so each has its own class here.
"""

from __future__ import annotations

import ctypes

from perfbpfd.kernel.structs import KernelStruct, u8, u32, u64

# The room for the name of a map or a program, with its final NUL.
OBJ_NAME_LEN = 16


class MapCreateAttr(KernelStruct):
    """The argument of BPF_MAP_CREATE."""

    c_name = "union bpf_attr"
    is_extensible = True
    _fields_ = (
        ("map_type", u32),
        ("key_size", u32),
        ("value_size", u32),
        ("max_entries", u32),
        ("map_flags", u32),
        ("inner_map_fd", u32),
        ("numa_node", u32),
        ("map_name", ctypes.c_char * OBJ_NAME_LEN),
        ("map_ifindex", u32),
        ("btf_fd", u32),
        ("btf_key_type_id", u32),
        ("btf_value_type_id", u32),
        ("btf_vmlinux_value_type_id", u32),
        ("map_extra", u64),
    )


class MapElementAttr(KernelStruct):
    """The argument of the commands that look up, update and delete one element of a map."""

    c_name = "union bpf_attr"
    is_extensible = True
    _fields_ = (
        ("map_fd", u32),
        ("key", u64),
        ("value", u64),
        ("flags", u64),
    )


class MapBatchAttr(KernelStruct):
    """The argument of BPF_MAP_LOOKUP_BATCH."""

    c_name = "union bpf_attr.batch"
    is_extensible = True
    _fields_ = (
        ("in_batch", u64),
        ("out_batch", u64),
        ("keys", u64),
        ("values", u64),
        ("count", u32),
        ("map_fd", u32),
        ("elem_flags", u64),
        ("flags", u64),
    )


class ProgLoadAttr(KernelStruct):
    """The argument of BPF_PROG_LOAD."""

    c_name = "union bpf_attr"
    is_extensible = True
    _fields_ = (
        ("prog_type", u32),
        ("insn_cnt", u32),
        ("insns", u64),
        ("license", u64),
        ("log_level", u32),
        ("log_size", u32),
        ("log_buf", u64),
        ("kern_version", u32),
        ("prog_flags", u32),
        ("prog_name", ctypes.c_char * OBJ_NAME_LEN),
        ("prog_ifindex", u32),
        ("expected_attach_type", u32),
        ("prog_btf_fd", u32),
        ("func_info_rec_size", u32),
        ("func_info", u64),
        ("func_info_cnt", u32),
        ("line_info_rec_size", u32),
        ("line_info", u64),
        ("line_info_cnt", u32),
        ("attach_btf_id", u32),
        ("attach_btf_obj_fd", u32),
    )


class ProgTestRunAttr(KernelStruct):
    """The argument of BPF_PROG_TEST_RUN."""

    c_name = "union bpf_attr.test"
    is_extensible = True
    _fields_ = (
        ("prog_fd", u32),
        ("retval", u32),
        ("data_size_in", u32),
        ("data_size_out", u32),
        ("data_in", u64),
        ("data_out", u64),
        ("repeat", u32),
        ("duration", u32),
        ("ctx_size_in", u32),
        ("ctx_size_out", u32),
        ("ctx_in", u64),
        ("ctx_out", u64),
        ("flags", u32),
        ("cpu", u32),
    )


class GetIdAttr(KernelStruct):
    """The argument of the commands that find the next id, or open an object by its id (in `start_id`)."""

    c_name = "union bpf_attr"
    is_extensible = True
    _fields_ = (
        ("start_id", u32),
        ("next_id", u32),
        ("open_flags", u32),
    )


class GetInfoAttr(KernelStruct):
    """The argument of BPF_OBJ_GET_INFO_BY_FD."""

    c_name = "union bpf_attr.info"
    is_extensible = True
    _fields_ = (
        ("bpf_fd", u32),
        ("info_len", u32),
        ("info", u64),
    )


class RawTracepointAttr(KernelStruct):
    """The argument of BPF_RAW_TRACEPOINT_OPEN."""

    c_name = "union bpf_attr.raw_tracepoint"
    is_extensible = True
    _fields_ = (
        ("name", u64),
        ("prog_fd", u32),
    )


class BtfLoadAttr(KernelStruct):
    """The argument of BPF_BTF_LOAD."""

    c_name = "union bpf_attr"
    is_extensible = True
    _fields_ = (
        ("btf", u64),
        ("btf_log_buf", u64),
        ("btf_size", u32),
    )


class LinkCreateAttr(KernelStruct):
    """The argument of BPF_LINK_CREATE, for a link to a network interface."""

    c_name = "union bpf_attr.link_create"
    is_extensible = True
    _fields_ = (
        ("prog_fd", u32),
        ("target_ifindex", u32),
        ("attach_type", u32),
    )


class IteratedTasks(KernelStruct):
    """The tasks that an iterator is limited to."""

    c_name = "union bpf_iter_link_info.task"
    is_extensible = True
    _fields_ = (
        ("tid", u32),
        ("pid", u32),
    )


class IteratorLinkAttr(KernelStruct):
    """The argument of BPF_LINK_CREATE, for an iterator."""

    c_name = "union bpf_attr.link_create"
    is_extensible = True
    _fields_ = (
        ("prog_fd", u32),
        ("target_fd", u32),
        ("attach_type", u32),
        ("flags", u32),
        ("iter_info", u64),
        ("iter_info_len", u32),
    )


class IteratorAttr(KernelStruct):
    """The argument of BPF_ITER_CREATE."""

    c_name = "union bpf_attr.iter_create"
    _fields_ = (
        ("link_fd", u32),
        ("flags", u32),
    )


class KprobeMultiPlaces(KernelStruct):
    """Where a kprobe_multi link goes."""

    c_name = "union bpf_attr.link_create.kprobe_multi"
    _fields_ = (
        ("flags", u32),
        ("cnt", u32),
        ("syms", u64),
        ("addrs", u64),
        ("cookies", u64),
    )


class KprobeMultiLinkAttr(KernelStruct):
    """The argument of BPF_LINK_CREATE for such a link."""

    c_name = "union bpf_attr.link_create"
    is_extensible = True
    _fields_ = (*LinkCreateAttr._fields_, ("flags", u32), ("kprobe_multi", KprobeMultiPlaces))


class UprobeMultiPlaces(KernelStruct):
    """Where a uprobe_multi link goes."""

    c_name = "union bpf_attr.link_create.uprobe_multi"
    _fields_ = (
        ("path", u64),
        ("offsets", u64),
        ("ref_ctr_offsets", u64),
        ("cookies", u64),
        ("cnt", u32),
        ("flags", u32),
        ("pid", u32),
    )


class UprobeMultiLinkAttr(KernelStruct):
    """The argument of BPF_LINK_CREATE for such a link."""

    c_name = "union bpf_attr.link_create"
    is_extensible = True
    _fields_ = (*LinkCreateAttr._fields_, ("flags", u32), ("uprobe_multi", UprobeMultiPlaces))


class KprobeMultiInfo(KernelStruct):
    """What the kernel reports about a kprobe_multi link."""

    c_name = "struct bpf_link_info.kprobe_multi"
    is_extensible = True
    _fields_ = (
        ("addrs", u64),
        ("count", u32),
        ("flags", u32),
        ("missed", u64),
        ("cookies", u64),
    )


class LinkInfo(KernelStruct):
    """What the kernel reports about a link. The last field means something only for that type."""

    c_name = "struct bpf_link_info"
    is_extensible = True
    _fields_ = (
        ("type", u32),
        ("id", u32),
        ("prog_id", u32),
        ("kprobe_multi", KprobeMultiInfo),
    )


class UprobeMultiInfo(KernelStruct):
    """What the kernel reports about a uprobe_multi link."""

    c_name = "struct bpf_link_info.uprobe_multi"
    is_extensible = True
    _fields_ = (
        ("path", u64),
        ("offsets", u64),
        ("ref_ctr_offsets", u64),
        ("cookies", u64),
        ("path_size", u32),
        ("count", u32),
        ("flags", u32),
    )


class UprobeLinkInfo(KernelStruct):
    """As LinkInfo, for a link that may be of that type."""

    c_name = "struct bpf_link_info"
    is_extensible = True
    _fields_ = (*LinkInfo._fields_[:-1], ("uprobe_multi", UprobeMultiInfo))


class EventQueryAttr(KernelStruct):
    """The argument of BPF_TASK_FD_QUERY. The kernel fills in the last four fields."""

    c_name = "union bpf_attr.task_fd_query"
    is_extensible = True
    _fields_ = (
        ("pid", u32),
        ("fd", u32),
        ("flags", u32),
        ("buf_len", u32),
        ("buf", u64),
        ("prog_id", u32),
        ("fd_type", u32),
        ("probe_offset", u64),
        ("probe_addr", u64),
    )


class EnableStatsAttr(KernelStruct):
    """The argument of BPF_ENABLE_STATS."""

    c_name = "union bpf_attr.enable_stats"
    is_extensible = True
    _fields_ = (("type", u32),)


class MapInfo(KernelStruct):
    """What the kernel reports about a map."""

    c_name = "struct bpf_map_info"
    is_extensible = True
    _fields_ = (
        ("type", u32),
        ("id", u32),
        ("key_size", u32),
        ("value_size", u32),
        ("max_entries", u32),
        ("map_flags", u32),
        ("name", ctypes.c_char * OBJ_NAME_LEN),
        ("ifindex", u32),
        ("btf_vmlinux_value_type_id", u32),
        ("netns_dev", u64),
        ("netns_ino", u64),
        ("btf_id", u32),
        ("btf_key_type_id", u32),
        ("btf_value_type_id", u32),
    )


class ProgInfo(KernelStruct):
    """What the kernel reports about a program. It also fills each array that is given an address and a count."""

    c_name = "struct bpf_prog_info"
    is_extensible = True
    _fields_ = (
        ("type", u32),
        ("id", u32),
        ("tag", u8 * 8),
        ("jited_prog_len", u32),
        ("xlated_prog_len", u32),
        ("jited_prog_insns", u64),
        ("xlated_prog_insns", u64),
        ("load_time", u64),
        ("created_by_uid", u32),
        ("nr_map_ids", u32),
        ("map_ids", u64),
        ("name", ctypes.c_char * OBJ_NAME_LEN),
        ("ifindex", u32),
        ("gpl_compatible", u32, 1),
        ("netns_dev", u64),
        ("netns_ino", u64),
        ("nr_jited_ksyms", u32),
        ("nr_jited_func_lens", u32),
        ("jited_ksyms", u64),
        ("jited_func_lens", u64),
        ("btf_id", u32),
        ("func_info_rec_size", u32),
        ("func_info", u64),
        ("nr_func_info", u32),
        ("nr_line_info", u32),
        ("line_info", u64),
        ("jited_line_info", u64),
        ("nr_jited_line_info", u32),
        ("line_info_rec_size", u32),
        ("jited_line_info_rec_size", u32),
        ("nr_prog_tags", u32),
        ("prog_tags", u64),
        ("run_time_ns", u64),
        ("run_cnt", u64),
        ("recursion_misses", u64),
    )


class FuncInfo(KernelStruct):
    """One function of a program: where it begins, and its type in the program's BTF."""

    c_name = "struct bpf_func_info"
    _fields_ = (
        ("insn_off", u32),
        ("type_id", u32),
    )


class LineInfo(KernelStruct):
    """The line of source at which an instruction begins. Its file and its text are strings of the program's BTF."""

    c_name = "struct bpf_line_info"
    _fields_ = (
        ("insn_off", u32),
        ("file_name_off", u32),
        ("line_off", u32),
        ("line_col", u32),
    )

    @property
    def line(self) -> int:
        return int(self.line_col >> 10)


class BtfInfo(KernelStruct):
    """What the kernel reports about a BTF object."""

    c_name = "struct bpf_btf_info"
    is_extensible = True
    _fields_ = (
        ("btf", u64),
        ("btf_size", u32),
        ("id", u32),
        ("name", u64),
        ("name_len", u32),
        ("kernel_btf", u32),
    )
