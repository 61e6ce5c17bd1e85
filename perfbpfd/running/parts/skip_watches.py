"""Telling a probe's programs where the kernel counts its skips of them. compiler/watches.py says what that is for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from perfbpfd.compiling.compiler.description import MapId, Run
from perfbpfd.compiling.compiler.plan import Hook
from perfbpfd.compiling.compiler.watches import Watches
from perfbpfd.compiling.loaders.attachment import Attachment
from perfbpfd.host.facts import Facts
from perfbpfd.running.context import Context
from perfbpfd.running.parts.base import Part


class SkipWatches(Part):
    """`places` has, for each watch, where the addresses of its counters go in the arena."""

    def __init__(self, watches: Watches, places: Sequence[Run]) -> None:
        self._watches = watches
        self._places = places

    def learn(self, facts: Facts, context: Context) -> None:
        context.skip_counters.learn(facts)

    def tune(self, newer: SkipWatches) -> None:
        self._watches, self._places = newer._watches, newer._places

    def follow_hooks(self, attached: Iterable[Sequence[tuple[Hook, Attachment]]]) -> None:
        finder, words = self.around.context.skip_counters, self.around.words(MapId.ARENA)
        addresses: list[list[int]] = [[] for _ in self._places]
        for hook, attachment in (each for site in attached for each in reversed(site)):
            if hook.point.linked_places or hook.point.pid:
                continue
            watch = addresses[hook.site_number or 0]
            if hook.point.counts_misses and not hook.point.is_never_skipped:
                watch += finder.of_program(attachment.program)
            if self._watches.has_kprobe_counters:
                watch += finder.of_kprobe(attachment.program, attachment.event) or ()
        for place, watch in zip(self._places, addresses, strict=True):
            for position, address in itertools.zip_longest(range(place.count), watch[: place.count], fillvalue=0):
                words[place.at(position)] = address
