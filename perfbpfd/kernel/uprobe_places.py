"""Where an attached uprobe is, as the kernel tells it."""

from __future__ import annotations

from ctypes import addressof
from typing import NamedTuple

from perfbpfd.kernel import bpf
from perfbpfd.kernel.bpf_structs import UprobeLinkInfo
from perfbpfd.kernel.multi_links import is_for_returns, is_link
from perfbpfd.kernel.structs import u64
from perfbpfd.kernel.syscalls import Handle


class UprobePlace(NamedTuple):
    """An offset in a file, and whether the probe there is the kernel's return probe."""

    offset: int
    is_return_probe: bool


def uprobe_places(attachment: Handle) -> list[UprobePlace]:
    """Those of a perf event or a link. Other hooks have none, nor has a link before Linux 6.8. Raises OSError."""
    if is_link(attachment):
        return _of_link(attachment)
    answer = bpf.query_event(attachment)
    if answer.fd_type not in (bpf.FD_TYPE_UPROBE, bpf.FD_TYPE_URETPROBE):
        return []
    return [UprobePlace(answer.probe_offset, answer.fd_type == bpf.FD_TYPE_URETPROBE)]


def _of_link(link: Handle) -> list[UprobePlace]:
    info = bpf.fill_info(link, UprobeLinkInfo())
    if info.type != bpf.LINK_TYPE_UPROBE_MULTI or not info.uprobe_multi.count:
        return []
    offsets, request = (u64 * info.uprobe_multi.count)(), UprobeLinkInfo()
    request.uprobe_multi.count, request.uprobe_multi.offsets = len(offsets), addressof(offsets)
    bpf.fill_info(link, request)
    return [UprobePlace(offset, is_for_returns(info.uprobe_multi.flags)) for offset in offsets]
