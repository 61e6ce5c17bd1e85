"""Starting threads, which a limit on tasks or on memory can prevent."""

from __future__ import annotations

import threading
from collections.abc import Callable

from perfbpfd.base.errors import HostError


def start_thread(name: str, run: Callable[[], object]) -> threading.Thread:
    """Start a thread that never holds up the exit. Raises HostError."""
    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise HostError("cannot start a thread", "check TasksMax= and the limits on memory") from None
    return thread
