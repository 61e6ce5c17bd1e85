"""The switch that lets one set of a probe's hooks take over from another with a single store."""

from __future__ import annotations

import contextlib
import os

from perfbpfd.kernel import bpf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.running.state.names import SWITCH
from perfbpfd.running.state.store import Store

# The token that no hooks have.
OFF = 0
_SPEC = bpf.MapSpec("pb_switch", bpf.MAP_ARRAY, 4, 8, 1, bpf.F_MMAPABLE)


def new_token() -> int:
    """A number for a new set of hooks. It is odd, so it is not OFF, and it fits an instruction's constant."""
    return int.from_bytes(os.urandom(4), "little") >> 1 | 1


class Switch:
    """One word that holds a token. A program returns at once unless it was loaded with that token."""

    def __init__(self, handle: Handle) -> None:
        with contextlib.ExitStack() as undo:
            self.handle = undo.enter_context(handle)
            self.map = bpf.Map(_SPEC, handle, cpus=1)
            self._word = undo.enter_context(self.map.words())
            self.close = undo.pop_all().close

    @classmethod
    def of(cls, probe: str, store: Store) -> Switch:
        """The switch that the last daemon left for the probe, or else a new one."""
        with contextlib.ExitStack() as undo:
            if handle := store.borrow(probe, SWITCH):
                undo.enter_context(handle)
                if bpf.Map(_SPEC, handle, cpus=1).fits():
                    undo.pop_all()
                    return cls(handle)
                store.discard(probe, [SWITCH])
        return cls(bpf.Map.create(_SPEC, cpus=1).handle)

    @property
    def token(self) -> int:
        return self._word[0]

    def turn_to(self, token: int) -> None:
        # Whatever was written for the new programs must be there before they can run.
        fence_for()()
        self._word[0] = token
