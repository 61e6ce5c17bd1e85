"""Turning a probe's switch from old uprobes to new ones at a moment at which no hit is between the two.

At one place, the kernel runs the newest uprobe first. A hit that the new program has turned away is missed if the
switch turns before the old program sees it. A thread that is in the new program is not between the two, so the turn
is left to such a thread.
"""

from __future__ import annotations

import contextlib
import time

from perfbpfd.compiling.loaders.handover_code import IN_BETWEEN, Word
from perfbpfd.kernel import bpf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.running.engine.switch import OFF, Switch

# How long to wait for a hit that can turn the switch, in nanoseconds, and how often to look, in seconds.
_PATIENCE, _PAUSE = 250_000_000, 0.0005
_SPEC = bpf.MapSpec("pb_handover", bpf.MAP_ARRAY, 4, 8 * len(Word), 1, bpf.F_MMAPABLE)


class Handover:
    """The words in which a new set of hooks notes the hits that it turns away."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as undo:
            words_map = bpf.Map.create(_SPEC, cpus=1)
            self.handle = undo.enter_context(words_map.handle)
            self._words = undo.enter_context(words_map.words())
            self.close = undo.pop_all().close

    def turn(self, switch: Switch, token: int, new_hooks_run_first: bool) -> bool:
        """Turn the switch to the new hooks' token. Returns False if a hit may have been between old and new."""
        words, began = self._words, time.monotonic_ns()
        if new_hooks_run_first:
            fence_for()()
            words[Word.OLD_TOKEN] = switch.token
        while switch.token != token and time.monotonic_ns() < min(began, words[Word.LAST_TIME]) + _PATIENCE:
            time.sleep(_PAUSE)
        turned_at = time.monotonic_ns()
        switch.turn_to(token)
        words[Word.OLD_TOKEN] = OFF
        if words[Word.TURNED_BY]:
            return words[Word.TURNED_BY] == words[Word.LAST_THREAD]
        return words[Word.LAST_TIME] + IN_BETWEEN < turned_at
