"""The account of what became of each of a probe's events."""

from __future__ import annotations

import logging

from perfbpfd.outputs.export.event_bus import EventBus
from perfbpfd.running.state.journal import Journal, Tally

log = logging.getLogger(__name__)


class EventAccount:
    """Keeps, in a probe's journal, the count of the lines that the event log has written and has not.

    Every delivered event is written, unwritten or waiting. Those that wait when the daemon dies become unwritten.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def delivered(self, count: int, for_the_log: bool) -> None:
        self._journal.add({Tally.DELIVERED: count, Tally.WRITTEN: 0 if for_the_log else count})

    def writing(self, count: int, may_stop_mid_line: bool) -> None:
        self._journal.add({Tally.WRITING: count, Tally.MID_LINE: may_stop_mid_line - self._journal[Tally.MID_LINE]})

    def wrote(self, count: int, tried: int, is_mid_line: bool) -> None:
        mid_line = is_mid_line - self._journal[Tally.MID_LINE]
        self._journal.add({Tally.WRITTEN: count, Tally.WRITING: -tried, Tally.MID_LINE: mid_line})

    def dropped(self, count: int) -> None:
        self._journal.add({Tally.UNWRITTEN: count})

    def close(self, bus: EventBus) -> None:
        """Forget a torn line, if the log has since come to end with a whole one, whoever wrote that."""
        if not bus.log_is_torn:
            self._journal.add({Tally.MID_LINE: -self._journal[Tally.MID_LINE]})

    def settle_after_restart(self, probe: str, sent: int | None) -> None:
        """Book what went with the last daemon. `sent` is how many events the programs have put into rings.

        Call this before the rings are mapped again, since nothing more can be sent until then.
        """
        journal = self._journal
        never_read = 0 if sent is None else max(sent - journal[Tally.DELIVERED] - journal[Tally.ORPHANED], 0)
        waiting = journal[Tally.DELIVERED] - journal[Tally.WRITTEN] - journal[Tally.UNWRITTEN]
        in_a_write = journal[Tally.WRITING]
        if waiting:
            doubt = f"; up to {in_a_write} of them may be in it all the same" if in_a_write else ""
            log.warning('probe "%s": the last daemon left %d events out of the log%s', probe, waiting, doubt)
        journal.add(
            {
                Tally.ORPHANED: never_read,
                Tally.UNWRITTEN: waiting,
                Tally.UNCERTAIN: in_a_write,
                Tally.WRITING: -in_a_write,
            }
        )
