"""Links that attach one program at many functions: kprobe_multi and uprobe_multi."""

from __future__ import annotations

import os
from collections.abc import Sequence
from ctypes import Array, addressof, c_uint64

from perfbpfd.kernel import bpf
from perfbpfd.kernel.bpf_structs import KprobeMultiLinkAttr, LinkInfo, UprobeMultiLinkAttr
from perfbpfd.kernel.structs import u64
from perfbpfd.kernel.syscalls import Handle

# Each is an address or an offset in a file, with the cookie that the program gets there.
Places = Sequence[tuple[int, int]]
_AT_RETURN = 1


def _columns(places: Places) -> tuple[Array[c_uint64], ...]:
    return tuple((u64 * len(places))(*column) for column in zip(*places, strict=True))


def link_kprobes(places: Places, program: Handle) -> Handle:
    """Attach at the entries of these kernel functions."""
    addresses, cookies = _columns(places)
    attr = KprobeMultiLinkAttr(prog_fd=program.fd, attach_type=bpf.TRACE_KPROBE_MULTI)
    attr.kprobe_multi.cnt = len(places)
    attr.kprobe_multi.addrs, attr.kprobe_multi.cookies = addressof(addresses), addressof(cookies)
    return bpf.create_link(attr)


def link_uprobes(path: str, retprobe: bool, places: Places, program: Handle) -> Handle:
    """Attach at these offsets in a file, for every process."""
    (offsets, cookies), name = _columns(places), bpf.buffer(os.fsencode(path))
    attr = UprobeMultiLinkAttr(prog_fd=program.fd, attach_type=bpf.TRACE_UPROBE_MULTI)
    attr.uprobe_multi.path, attr.uprobe_multi.flags = addressof(name), _AT_RETURN if retprobe else 0
    attr.uprobe_multi.cnt = len(places)
    attr.uprobe_multi.offsets, attr.uprobe_multi.cookies = addressof(offsets), addressof(cookies)
    return bpf.create_link(attr)


def is_for_returns(flags: int) -> bool:
    """Whether a link with these flags has return probes."""
    return bool(flags & _AT_RETURN)


def is_link(attachment: Handle) -> bool:
    """Whether a descriptor that attaches a program is a link, and not a perf event."""
    # The kernel spells it in both ways: one for a link that was made here, and one for a link opened by its id or pin.
    return os.readlink(f"/proc/self/fd/{attachment.fd}") in ("anon_inode:bpf_link", "anon_inode:bpf-link")


def missed_by_link(link: Handle) -> int | None:
    """The hits that a kprobe_multi link has skipped before they reached its program. None for any other link."""
    info = bpf.fill_info(link, LinkInfo())
    return int(info.kprobe_multi.missed) if info.type == bpf.LINK_TYPE_KPROBE_MULTI else None
