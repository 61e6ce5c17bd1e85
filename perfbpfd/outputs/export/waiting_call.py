"""A timed call that has begun and not ended, as `perfbpfd pending` lists it."""

from __future__ import annotations

from collections.abc import Mapping

from perfbpfd.base.frozen import frozen


@frozen
class ThreadState:
    """What a thread is doing. Its stacks begin with the leaf, and are empty unless it is blocked."""

    pid: int
    comm: str
    # One of running, sleeping, uninterruptible and stopped.
    state: str
    kernel_stack: tuple[str, ...] = ()
    user_stack: tuple[str, ...] = ()


@frozen
class WaitingCall:
    """One call. Of its labels, it has those that need nothing of its end."""

    probe: str
    # When it began, in monotonic nanoseconds.
    since: int
    labels: Mapping[str, str]
    # The thread in which it began, or 0 if that is not known.
    tid: int
    # Otherwise a key pairs it with its end, and its thread may have gone on to other work.
    is_in_thread: bool
    thread: ThreadState | None = None
