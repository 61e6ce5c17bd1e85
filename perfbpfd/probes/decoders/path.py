"""path(): a file's whole path, across mounts, from the root of its mount namespace."""

from __future__ import annotations

from perfbpfd.base.errors import mismatch
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.string import ANY_STRING, LONG_STRING_ROOM, STRING_TYPE, Text
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member, offset_of
from perfbpfd.probes.language.types import Struct, pointed_to
from perfbpfd.probes.language.values import Value


def _offsets(types: Types) -> tuple[int, ...]:
    """In the order of the prelude's struct path_offsets."""
    return (
        offset_of(types, "path", "mnt"),
        offset_of(types, "path", "dentry"),
        offset_of(types, "mount", "mnt"),
        offset_of(types, "vfsmount", "mnt_root"),
        offset_of(types, "mount", "mnt_parent"),
        offset_of(types, "mount", "mnt_mountpoint"),
        offset_of(types, "mount", "mnt_ns"),
        offset_of(types, "dentry", "d_parent"),
        offset_of(types, "dentry", "d_name") + offset_of(types, "qstr", "name"),
        offset_of(types, "dentry", "d_sb"),
        offset_of(types, "super_block", "s_type"),
        offset_of(types, "file_system_type", "name"),
    )


def _capture(types: Types, value: Value) -> Value:
    holder = pointed_to(value.type)
    if value.is_bytes or not isinstance(holder, Struct) or holder.name not in ("file", "path"):
        raise mismatch(
            f"path() needs a struct file or a struct path, and this is {value.type.spelling}",
            "a dentry does not say where it is mounted, so read its .d_name.name; for a string, use str()",
        )
    path = member(value, "f_path") if holder.name == "file" else value
    return Value(STRING_TYPE, nodes.LoadString(0, nodes.PathText(path.word, _offsets(types))))


DECODERS = [Decoder("path", Text(), _capture, reads_memory=True, least_room=LONG_STRING_ROOM, any_result=ANY_STRING)]
