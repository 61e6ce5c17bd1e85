"""A thread for slow jobs, so that a loop never has to wait for one."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from perfbpfd.base.errors import Stopped
from perfbpfd.base.loop import Job, run_and_report, run_into
from perfbpfd.base.threads import start_thread

T = TypeVar("T")


class Worker:
    """Runs jobs one at a time, in order, on a thread that starts with the first.

    Unlike the threads of concurrent.futures, it never holds up the exit: a job can hang in the kernel for good.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Job] | None] = queue.SimpleQueue()
        self._waiting: set[str] = set()
        self._name = name
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    @classmethod
    def started(cls, name: str) -> Worker:
        """One whose thread runs already, for jobs that must not fail for want of a thread. Raises HostError."""
        worker = cls(name)
        worker._thread = start_thread(name, worker._run)
        return worker

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue a job. After `close`, its future raises Stopped. Raises HostError if the thread cannot start."""
        future: Future[T] = Future()
        with self._lock:
            if self._is_closed:
                future.set_exception(Stopped())
                return future
            self._thread = self._thread or start_thread(self._name, self._run)
            self._jobs.put((future, job))
        return future

    def ensure(self, name: str, job: Job) -> None:
        """Queue a job whose result nobody waits for, unless one of that name is queued. For `started` workers."""

        def run() -> None:
            self._waiting.discard(name)
            run_and_report(job)

        if name not in self._waiting:
            self._waiting.add(name)
            self.submit(run)

    def close(self, patience: float | None = None) -> None:
        """Take no more jobs, and wait up to `patience` seconds for those that are queued."""
        with self._lock:
            self._is_closed = True
            self._jobs.put(None)
        if self._thread:
            self._thread.join(patience)

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A function of its own, so that nothing of a finished job stays referenced while the thread waits."""
        queued = self._jobs.get()
        if queued:
            run_into(*queued)
        return queued is not None
