"""How much memory the kernel takes for a map, worked out from its shape."""

from __future__ import annotations

import mmap

from perfbpfd.kernel import bpf

# struct htab_elem without its key, struct bucket, and struct stack_map_bucket without its stack.
_HASH_ELEMENT, _BUCKET, _STACK_HEADER = 48, 16, 16
_POINTER = 8
_LPM_TRIE, _SOCKHASH, _DEVMAP_HASH = 11, 18, 25


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def map_bytes(spec: bpf.MapSpec, cpus: int) -> int:
    """The most that the map can take on a host with so many possible CPUs, to within a few pages."""
    key, value = _rounded_up(spec.key_size, _POINTER), _rounded_up(spec.value_size, _POINTER)
    if spec.type in bpf.PER_CPU_MAPS:
        value = _POINTER + cpus * value
    buckets = 1 << max(spec.entries - 1, 0).bit_length()
    if spec.type == bpf.MAP_RINGBUF:
        content = spec.entries + 2 * mmap.PAGESIZE
    elif spec.type == bpf.MAP_STACK_TRACE:
        content = spec.entries * (_STACK_HEADER + value) + buckets * _POINTER
    elif spec.type == _LPM_TRIE:
        # There can be an inner node for each leaf.
        content = 2 * spec.entries * (_HASH_ELEMENT + key + value)
    elif spec.type in (*bpf.HASHES, bpf.MAP_HASH_OF_MAPS, _SOCKHASH, _DEVMAP_HASH):
        # Each CPU has one element to spare.
        content = (spec.entries + cpus) * (_HASH_ELEMENT + key + value) + buckets * _BUCKET
    else:
        content = spec.entries * value
    companion = map_bytes(spec.companion, cpus) if spec.companion else 0
    return _rounded_up(content, mmap.PAGESIZE) + mmap.PAGESIZE + companion
