"""Names that take too long for the loop. It asks for one, goes on, and finds it ready the next time."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Generic

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.loop import run_and_report
from perfbpfd.base.worker import Worker
from perfbpfd.reading.readers.base import K, NameNotReady, V, remember

_MOST_UNFETCHED = 1 << 17

log = logging.getLogger(__name__)


class Lookup(Generic[K, V]):
    """Looks up one kind of name on a thread of its own, so that one that hangs delays no other kind.

    `find` gets all keys that are waiting, each with the monotonic time in nanoseconds at which it was asked for, and
    gives keys with their names. A key that it leaves out is looked up again when it is next asked for.

    A name waits until it is fetched, and is then kept for `keep` seconds: one reading may need it several times.
    With 0, it is only for the caller that waits for it. Any thread may use this.
    """

    def __init__(self, kind: str, find: Callable[[Mapping[K, int]], Iterable[tuple[K, V]]], keep: float = 1) -> None:
        self._kind = kind
        self._find = find
        self._keep = keep
        self._worker = Worker(kind)
        self._lock = threading.RLock()
        # The keys that have no answer yet, and those of them that no search has taken up.
        self._sought: set[K] = set()
        self._queued: dict[K, int] = {}
        self._unfetched: OrderedDict[K, V] = OrderedDict()
        # Each name with the time at which it expires, the earliest first.
        self._fetched: OrderedDict[K, tuple[V, float]] = OrderedDict()
        # Done when every key that has been asked for so far has been looked for.
        self.search: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.search.set_result(None)

    def ask(self, key: K) -> None:
        """Have a key looked for, unless that is under way."""
        with self._lock:
            if key not in self._sought:
                if not self._queued:
                    self.search = self._worker.submit(lambda: run_and_report(self._search))
                self._sought.add(key)
                self._queued[key] = time.monotonic_ns()

    def get(self, key: K, patience: float | None = 0) -> V:
        """The name for a key. Raises NameNotReady if it has not come within `patience` seconds."""
        with self._lock:
            while self._fetched and next(iter(self._fetched.values()))[1] <= time.monotonic():
                self._fetched.popitem(last=False)
            if key in self._fetched or key in self._unfetched:
                return self._fetch(key)
            self.ask(key)
        if patience == 0:
            raise NameNotReady
        concurrent.futures.wait([self.search], patience)
        with self._lock:
            if not self._keep:
                self._sought.discard(key)
            return self._fetch(key)

    def _fetch(self, key: K) -> V:
        if key in self._unfetched:
            self._fetched[key] = self._unfetched.pop(key), time.monotonic() + self._keep
        if key not in self._fetched:
            raise NameNotReady
        return self._fetched[key][0]

    def correct(self, names: Mapping[K, V]) -> None:
        """Replace names that have changed. Their keys need not wait again, and an answer on its way is ignored."""
        with self._lock:
            for key, name in names.items():
                if key in self._fetched:
                    self._fetched[key] = name, self._fetched[key][1]
                elif key in self._sought or key in self._unfetched:
                    self._answer(key, name)

    def forget(self) -> None:
        """Drop all names, so that each is looked up again."""
        with self._lock:
            self._unfetched.clear()
            self._fetched.clear()

    def _answer(self, key: K, name: V) -> None:
        self._sought.discard(key)
        remember(self._unfetched, key, name, _MOST_UNFETCHED)

    def _search(self) -> None:
        with self._lock:
            keys, self._queued = self._queued, {}
        try:
            for key, name in self._find(keys):
                with self._lock:
                    if key in self._sought:
                        self._answer(key, name)
        except (OSError, ProbeError) as error:
            log.warning("cannot look up %s: %s", self._kind, error)
        finally:
            with self._lock:
                self._sought -= keys.keys() - self._queued.keys()

    def close(self, patience: float) -> None:
        self._worker.close(patience)
