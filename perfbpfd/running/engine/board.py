"""The loop's side of an Engine: the published view of each probe."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

from perfbpfd.base.errors import ProbeState
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.snapshot import ProbeStatus
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.base import DECODER_ERRORS
from perfbpfd.running.engine.context import Context
from perfbpfd.running.engine.view import ProbeView

log = logging.getLogger(__name__)


class Board:
    """Only the loop changes it. `views` is replaced whole each time, so any thread may look at that."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._order: Sequence[str] = ()
        self.views: Mapping[str, ProbeView] = {}

    def show_only(self, probes: Sequence[str]) -> None:
        """Say which probes there are, in the order of the configuration. Each shows once it is published."""
        self._order = probes
        self.views = {name: self.views[name] for name in probes if name in self.views}

    def publish(self, view: ProbeView) -> None:
        for stream in view.streams:
            stream.reader.start(self._context.loop)
        views = {**self.views, view.spec.name: view}
        self.views = {name: views[name] for name in self._order if name in views}

    def topics(self) -> set[Topic | None]:
        """The kinds of name that any probe depends on."""
        return {topic for view in self.views.values() for topic in view.topics()}

    def statuses(self) -> tuple[ProbeStatus, ...]:
        names, now = self._context.names.without_waiting, self._context.now()
        return tuple(view.status(names, now) for view in self.views.values())

    def exporter_families(self) -> Iterable[Family]:
        """ebpf_exporter's own metrics, if any of its files is running."""
        running = [
            (view.spec.exporter, view.programs, view.totals.books().get(DECODER_ERRORS, 0))
            for view in self.views.values()
            if view.spec.exporter and view.totals and view.state is ProbeState.ATTACHED
        ]
        if not running:
            return ()
        # Imported here, so that a daemon without such a probe does without its memory.
        from perfbpfd.probes.ebpf_exporter.own_metrics import own_families

        return own_families(running)

    @contextlib.contextmanager
    def renaming(self, topic: Topic) -> Iterator[None]:
        """Put this around a change of the host's names, so that what was counted before it keeps the old ones."""
        concerned = [view for view in self.views.values() if topic in view.topics()]
        for view in concerned:
            try:
                view.read(self._context.names.without_waiting, self._context.now())
            except Exception:
                log.exception('probe "%s" cannot be read; please report it', view.spec.name)
        yield
        self.forget_labels(topic)

    def forget_labels(self, topic: Topic) -> None:
        """Have keys that depend on this kind of name printed anew when they next grow."""
        for view in self.views.values():
            if view.totals and topic in view.totals.topics():
                view.totals.forget_labels()
