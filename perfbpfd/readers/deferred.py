"""Names that take too long for the loop. It asks for one, goes on, and finds it ready the next time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from perfbpfd.base.worker import Worker
from perfbpfd.readers.cgroups import NameNotReady

T = TypeVar("T")
_MOST_WAITING = 1 << 17


class Deferred:
    """`result` and `forget` belong to the loop."""

    def __init__(self) -> None:
        self._worker = Worker("names")
        self._asked: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        # Done when every name that has been asked for so far is ready.
        self.latest: Future[Any] = Future()
        self.latest.set_result(None)

    def result(self, key: Hashable, prepare: Callable[[], Callable[[], T]]) -> T:
        """What the job for a key has given. The first time, `prepare` makes that job. Raises NameNotReady."""
        if key not in self._asked:
            self.latest = self._asked[key] = self._worker.submit(prepare())
            if len(self._asked) > _MOST_WAITING:
                self._asked.popitem(last=False)
        elif self._asked[key].done():
            return cast(T, self._asked.pop(key).result())
        raise NameNotReady

    def forget(self) -> None:
        """Names have changed, so what has not been fetched may be wrong."""
        self._asked.clear()

    def close(self, patience: float) -> None:
        self._worker.close(patience)
