"""An event loop: one thread that runs short jobs when a descriptor is readable, a time has come, or it is asked to."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import selectors
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import HostError, Stopped

T = TypeVar("T")
Job = Callable[[], object]

log = logging.getLogger(__name__)


def run_into(future: Future[T], job: Callable[[], T]) -> None:
    """Run a job, and give its result or its exception to the future."""
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)


def run_and_report(job: Job) -> None:
    """Run a job whose result nobody waits for. An exception is logged, and goes no further."""
    try:
        job()
    except Stopped:
        log.debug("a job was given up at the stop")
    except HostError as error:
        log.error("%s", error)
    except Exception:
        log.exception("internal error; please report it")


class Loop:
    """Any thread may use `post`, `call` and `stop`; a signal handler, `post`. The rest is for the loop's thread."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Job] = deque()
        self._timers: list[tuple[float, int, Job]] = []
        self._timer_numbers = itertools.count()
        self._is_running = True
        self._is_closed = False
        # Reentrant, since a signal handler may post while the thread that it interrupted is posting.
        self._posting = threading.RLock()
        self._woken, self.waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._woken, selectors.EVENT_READ)

    def watch(self, fd: int, when_readable: Job) -> None:
        self._selector.register(fd, selectors.EVENT_READ, when_readable)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def later(self, seconds: float, job: Job) -> None:
        heapq.heappush(self._timers, (self.clock.now() + seconds, next(self._timer_numbers), job))

    def post(self, job: Job) -> bool:
        """Have a job run soon. Returns False if it never will, because the loop is closed."""
        with self._posting:
            if self._is_closed:
                return False
            self._posted.append(job)
            try:
                os.write(self.waker, b"\0")
            except BlockingIOError:
                log.debug("the loop is behind, and has been woken already")
            return True

    def call(self, job: Callable[[], T]) -> T:
        """Run a job on the loop and wait for its result. Raises Stopped if the loop is closed."""
        future: Future[T] = Future()
        if not self.post(lambda: run_into(future, job)):
            raise Stopped
        return future.result()

    def stop(self) -> None:
        def end() -> None:
            self._is_running = False

        self.post(end)

    def run(self) -> None:
        """Returns after `stop`, when all that was posted has run."""
        while self._is_running:
            for job in self._due_jobs():
                run_and_report(job)
        with self._posting:
            self._is_closed = True
        while self._posted:
            run_and_report(self._posted.popleft())

    def _due_jobs(self) -> list[Job]:
        timeout = max(self._timers[0][0] - self.clock.now(), 0) if self._timers else None
        jobs: list[Job] = []
        for key, _ in self._selector.select(timeout):
            if key.fd == self._woken:
                # Before the posted jobs are taken. Otherwise one that is posted in between would lose its wake-up.
                os.read(self._woken, 4096)
            else:
                jobs.append(key.data)
        jobs += [self._posted.popleft() for _ in range(len(self._posted))]
        now = self.clock.now()
        while self._timers and self._timers[0][0] <= now:
            jobs.append(heapq.heappop(self._timers)[2])
        return jobs

    def close(self) -> None:
        """Give back the loop's descriptors. It must not be running."""
        with self._posting:
            self._is_closed = True
        self._selector.close()
        os.close(self._woken)
        os.close(self.waker)
