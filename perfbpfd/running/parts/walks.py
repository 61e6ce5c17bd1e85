"""The hooks that the daemon sets off itself, so that they meet what has been there since before the probe."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from perfbpfd.compiling.compiler.plan import Hook
from perfbpfd.compiling.loaders.attachment import Attachment
from perfbpfd.kernel import bpf
from perfbpfd.running.parts.base import Part


def _walk(attachment: Attachment) -> None:
    """The kernel interrupts a walk that writes nothing after each million objects."""
    with bpf.open_iterator(attachment.event) as output:
        while True:
            with contextlib.suppress(BlockingIOError):
                if output.read() is not None:
                    return


class Walks(Part):
    """Runs a probe's iterators: those without a switch as soon as they are attached, and the others once it is on."""

    def open(self) -> None:
        self._attached: list[tuple[Hook, Attachment]] = []

    def follow_hooks(self, attached: Iterable[Sequence[tuple[Hook, Attachment]]]) -> None:
        earlier = [attachment for _, attachment in self._attached]
        self._attached = [(hook, each) for site in attached for hook, each in site if hook.point.is_iterator]
        for hook, attachment in self._attached:
            if hook.is_end and attachment not in earlier:
                _walk(attachment)

    def hooks_turned_on(self) -> None:
        for hook, attachment in self._attached:
            if not hook.is_end:
                _walk(attachment)
