"""Using a probe's maps without making the kernel skip other probes' hits. kernel/map_programs.py says how.

A map gets its programs when it first needs them. Where the kernel refuses one, the system call has to do.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from pathlib import Path
from typing import TypeVar

from perfbpfd.base.errors import ProbeError
from perfbpfd.host.btf import FUNC, Btf
from perfbpfd.kernel import bpf
from perfbpfd.kernel.map_programs import ITERATOR, LARGEST_ENTRY, Editor, Walker

# The most descriptors that the programs of one map hold.
DESCRIPTORS = 3
_SHORTAGES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)

Program = TypeVar("Program", Editor, Walker)

_lock = threading.Lock()
# None for a map whose program the kernel has refused.
_editors: weakref.WeakKeyDictionary[bpf.Map, Editor | None] = weakref.WeakKeyDictionary()
_walkers: weakref.WeakKeyDictionary[bpf.Map, Walker | None] = weakref.WeakKeyDictionary()
# The keys that the last walk of each map found.
_walked: weakref.WeakKeyDictionary[bpf.Map, set[bytes]] = weakref.WeakKeyDictionary()


@functools.cache
def _iterator_id() -> int:
    btf = Btf.read(Path("/sys/kernel/btf/vmlinux"))
    return btf.find(ITERATOR, FUNC) if btf else 0


def _program_of(
    table: bpf.Map, known: MutableMapping[bpf.Map, Program | None], make: Callable[[], Program | None]
) -> Program | None:
    """A map's program of one kind. After a shortage, the next call tries again."""
    with _lock, contextlib.suppress(ProbeError):
        if table not in known:
            try:
                known[table] = made = make()
                if made:
                    table.handle.closes_with(made.close)
            except OSError as error:
                if error.errno not in _SHORTAGES:
                    known[table] = None
    return known.get(table)


def editor(table: bpf.Map) -> Editor | bpf.Map:
    """What looks up, updates and deletes single keys of a hash map."""
    return _program_of(table, _editors, lambda: Editor(table)) or table


def _walker(table: bpf.Map) -> Walker | None:
    fits = table.spec.key_size + table.value_size <= LARGEST_ENTRY
    return _program_of(table, _walkers, lambda: Walker(table, _iterator_id()) if fits and _iterator_id() else None)


def most_items(table: bpf.Map) -> Iterable[tuple[bytes, bytes]]:
    """A map's keys with their values. One may be missed, or come twice, if its neighbours change meanwhile."""
    return (_walker(table) or table).items()


def items(table: bpf.Map, skip_unused: bool = False) -> Iterable[tuple[bytes, bytes]]:
    """All of them, each once. `skip_unused` leaves out the entries of an array that are all zeros."""
    if table.spec.type in bpf.ARRAYS:
        return (_walker(table) or table).items(skip_unused)
    found = dict(most_items(table))
    if not found.keys() >= _walked.get(table, set()):
        # A key that was only missed would later pass for a new one, and be counted from 0 again.
        found.update(most_items(table))
    _walked[table] = set(found)
    return found.items()
