"""The one loop that owns maps, ledgers and rings, and the workers that take slow jobs off it."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import os
import queue
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Job = Callable[[], object]

log = logging.getLogger(__name__)


def settle(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)


class Loop:
    """`post` and `call` are for any thread, and `post` for signal handlers too. The rest is for the loop's own."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Job] = deque()
        self._timers: list[tuple[float, int, Job]] = []
        self._order = itertools.count()
        self._running = True
        self._woken, self.waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._woken, lambda: os.read(self._woken, 4096))

    def watch(self, fd: int, readable: Job) -> None:
        self._selector.register(fd, selectors.EVENT_READ, readable)

    def forget(self, fd: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(fd)

    def later(self, seconds: float, job: Job) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), job))

    def post(self, job: Job) -> None:
        self._posted.append(job)
        with contextlib.suppress(BlockingIOError):
            os.write(self.waker, b"\0")

    def call(self, job: Callable[[], T]) -> T:
        """Run a job on the loop and wait for it."""
        future: Future[T] = Future()
        self.post(lambda: settle(future, job))
        return future.result()

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        while self._running:
            timeout = max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None
            jobs = [key.data for key, _ in self._selector.select(timeout)]
            jobs += [self._posted.popleft() for _ in range(len(self._posted))]
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                jobs.append(heapq.heappop(self._timers)[2])
            for job in jobs:
                try:
                    job()
                except Exception:
                    log.exception("internal error; please report it")


class Worker:
    """One job at a time, on a thread that never holds up the exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Job]] = queue.SimpleQueue()
        self._queued: set[str] = set()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def ensure(self, name: str, job: Job) -> None:
        """Queue a job whose result nobody waits for, unless one of that name is waiting already."""

        def run() -> None:
            self._queued.discard(name)
            try:
                job()
            except Exception:
                log.exception("internal error; please report it")

        if name not in self._queued:
            self._queued.add(name)
            self.submit(run)

    def _run(self) -> None:
        while True:
            settle(*self._jobs.get())
