"""Using a probe's maps without making the kernel skip other probes' hits. kernel/map_programs.py says how.

A map gets its programs when it first needs them. Where the kernel refuses one, the system call has to do.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from perfbpfd.base.errors import ProbeError
from perfbpfd.host.btf import FUNC, Btf
from perfbpfd.kernel import bpf
from perfbpfd.kernel.map_programs import ITERATOR, LARGEST_ENTRY, Editor, Walker

# The most descriptors that the programs of one map hold.
DESCRIPTORS = 3

_lock = threading.Lock()
_editors: weakref.WeakKeyDictionary[bpf.Map, Editor] = weakref.WeakKeyDictionary()
_walkers: weakref.WeakKeyDictionary[bpf.Map, Walker] = weakref.WeakKeyDictionary()
# The keys that the last walk of each map found.
_walked: weakref.WeakKeyDictionary[bpf.Map, set[bytes]] = weakref.WeakKeyDictionary()


@functools.cache
def _iterator_id() -> int:
    btf = Btf.read(Path("/sys/kernel/btf/vmlinux"))
    return btf.find(ITERATOR, FUNC) if btf else 0


def editor(table: bpf.Map) -> Editor | bpf.Map:
    """What looks up, updates and deletes single keys of a hash map."""
    with _lock, contextlib.suppress(OSError):
        if table not in _editors:
            _editors[table] = Editor(table)
            table.handle.closes_with(_editors[table].close)
    return _editors.get(table, table)


def _walker(table: bpf.Map) -> Walker | None:
    with _lock, contextlib.suppress(OSError, ProbeError):
        if table not in _walkers and table.spec.key_size + table.value_size <= LARGEST_ENTRY and _iterator_id():
            _walkers[table] = Walker(table, _iterator_id())
            table.handle.closes_with(_walkers[table].close)
    return _walkers.get(table)


def most_items(table: bpf.Map) -> Iterable[tuple[bytes, bytes]]:
    """A map's keys with their values. One may be missed, or come twice, if its neighbours change meanwhile."""
    return (_walker(table) or table).items()


def items(table: bpf.Map, skip_unused: bool = False) -> Iterable[tuple[bytes, bytes]]:
    """All of them, each once. `skip_unused` leaves out the entries of an array that are all zeros."""
    if table.spec.type in bpf.ARRAYS:
        if walker := _walker(table):
            return walker.items(skip_unused)
        unused = bytes(table.value_size) if skip_unused else None
        return (entry for entry in table.items() if entry[1] != unused)
    found = dict(most_items(table))
    if not found.keys() >= _walked.get(table, set()):
        # A key that was only missed would later pass for a new one, and be counted from 0 again.
        found.update(most_items(table))
    _walked[table] = set(found)
    return found.items()
