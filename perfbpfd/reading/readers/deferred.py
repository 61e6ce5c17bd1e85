"""Names that take too long for the loop. It asks for one, goes on, and finds it ready the next time."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from perfbpfd.base.worker import Worker
from perfbpfd.reading.readers.base import NameNotReady

T = TypeVar("T")
_MOST_WAITING = 1 << 17
# One reading may need a name several times, as for each lane of a series. So it is kept for this many seconds.
_KEEP_FETCHED = 1.0


class Deferred:
    """`result` and `forget` belong to the loop."""

    def __init__(self) -> None:
        self._worker = Worker("names")
        self._asked: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._fetched: dict[Hashable, Any] = {}
        self._fetched_until = 0.0
        # Done when every name that has been asked for so far is ready.
        self.latest: Future[Any] = Future()
        self.latest.set_result(None)

    def result(self, key: Hashable, prepare: Callable[[], Callable[[], T]]) -> T:
        """What the job for a key has given. The first time, `prepare` makes that job. Raises NameNotReady."""
        if (now := time.monotonic()) > self._fetched_until:
            self._fetched.clear()
        if key in self._fetched:
            return cast(T, self._fetched[key])
        if key not in self._asked:
            self.latest = self._asked[key] = self._worker.submit(prepare())
            if len(self._asked) > _MOST_WAITING:
                self._asked.popitem(last=False)
        elif self._asked[key].done():
            if not self._fetched:
                self._fetched_until = now + _KEEP_FETCHED
            self._fetched[key] = self._asked.pop(key).result()
            return cast(T, self._fetched[key])
        raise NameNotReady

    def forget(self) -> None:
        """Names have changed, so what has not been fetched may be wrong."""
        self._asked.clear()
        self._fetched.clear()

    def close(self, patience: float) -> None:
        self._worker.close(patience)
