"""A watcher outlives the failures of what it follows, and of what it calls."""

import queue

from perfbpfd.base import watcher
from tests.support.daemon import PATIENCE


def test_it_starts_again_and_reports_each_failure(monkeypatch, caplog):
    monkeypatch.setattr(watcher, "FIRST_PAUSE", 0.001)
    tries, seen = iter(range(3)), queue.SimpleQueue()

    def changes(stop):
        number = next(tries)
        if number == 0:
            raise OSError("the socket broke")
        yield number
        stop.sleep(PATIENCE)

    def on_change(number):
        if number == 1:
            raise ValueError("the handler broke")
        seen.put(number)

    following = watcher.Watcher("things", changes, on_change)
    assert seen.get(timeout=PATIENCE) == 2
    following.close(PATIENCE)
    assert caplog.messages == [
        "cannot follow the host's things: the socket broke; trying again",
        "cannot follow the host's things: the handler broke; trying again",
    ]
