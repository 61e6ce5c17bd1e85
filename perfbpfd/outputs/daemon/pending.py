"""The command `pending` of the control socket."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from perfbpfd.base.errors import HostError
from perfbpfd.outputs.export.waiting_call import WaitingCall
from perfbpfd.running.engine.engine import Engine

# Each call may have two stacks.
MOST_CALLS_OF_A_PROBE = 10_000


def _plain(call: WaitingCall, now: int) -> dict[str, Any]:
    fields = dataclasses.asdict(call)
    return {"age_seconds": (now - fields.pop("since")) / 1e9, **fields}


def answer_pending(engine: Engine, asked: dict[str, Any]) -> dict[str, Any]:
    """The calls, and for each timed probe how many it has in all."""
    probe, limit = asked.get("probe"), int(asked["limit"])
    if limit > MOST_CALLS_OF_A_PROBE:
        raise HostError(f"at most {MOST_CALLS_OF_A_PROBE:,} calls of a probe can be listed", "lower --limit")
    calls, now = engine.pending(probe, limit), time.monotonic_ns()
    timed = (each for each in engine.snapshot().probes if "oldest_pending_ns" in each.books)
    counts = {each.name: each.books["pending"] for each in timed if probe in (None, each.name)}
    if probe is not None and probe not in counts:
        raise HostError(f'probe "{probe}" is timing no calls', "name one that has `latency`, and is attached")
    return {"calls": [_plain(call, now) for call in calls], "pending": counts}
