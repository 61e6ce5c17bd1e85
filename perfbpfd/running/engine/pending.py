"""Listing the timed calls that are under way, with what their threads are doing."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from perfbpfd.base.errors import HostError, suggest
from perfbpfd.base.worker import Worker
from perfbpfd.outputs.export.waiting_call import ThreadState, WaitingCall
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.stacks.blocked import thread_states
from perfbpfd.reading.stacks.unwinder import Channel
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.view import ProbeView

T = TypeVar("T")
_PATIENCE = 30.0


def _result(job: concurrent.futures.Future[T]) -> T:
    try:
        return job.result(_PATIENCE)
    except concurrent.futures.TimeoutError:
        raise HostError("the daemon is busy with its probes", "ask again") from None


def _oldest_calls(views: Iterable[ProbeView], limit: int) -> list[WaitingCall]:
    calls = (itertools.islice(part.waiting_calls(), limit) for view in views for part in view.parts)
    return sorted(itertools.chain.from_iterable(calls), key=lambda call: call.since)


def _threads(tids: set[int], names: HostNames, worker: Worker) -> dict[int, ThreadState]:
    """The worker only starts and stops the unwinder, since a look at a process that hangs may take a while."""
    channel = Channel(pid=None)
    opened = worker.submit(lambda: names.unwinder.open(channel))

    def close() -> None:
        if opened.exception() is None:
            names.unwinder.close(channel)

    with contextlib.ExitStack() as afterwards:
        afterwards.callback(worker.submit, close)
        # Without an unwinder, each user stack says so.
        with contextlib.suppress(OSError):
            _result(opened)
        return thread_states(tids, names.unwinder)


def pending_calls(board: Board, names: HostNames, worker: Worker, probe: str | None, limit: int) -> list[WaitingCall]:
    """The `limit` oldest calls of one probe or of each, the oldest first. Raises HostError."""
    if probe is not None and probe not in board.views:
        raise HostError(f'there is no probe "{probe}"', suggest(probe, board.views))

    def of_probes() -> list[WaitingCall]:
        return _oldest_calls((view for name, view in board.views.items() if probe in (None, name)), limit)

    calls = _result(worker.submit(of_probes))
    tids = {call.tid for call in calls} - {0}
    threads = _threads(tids, names, worker) if tids else {}
    # A stack is that of a call only if the call has lasted until after it was read.
    lasting = {(call.probe, call.since) for call in _result(worker.submit(of_probes))}
    return [replace(call, thread=threads.get(call.tid)) for call in calls if (call.probe, call.since) in lasting]
