"""The loop's side of an Engine: the published view of each probe."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeState
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.snapshot import ProbeStatus
from perfbpfd.probes.language.columns import LabelSet
from perfbpfd.probes.language.values import Topic
from perfbpfd.running.context import Context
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
        for part in view.parts:
            part.start_reading()
        views = {**self.views, view.spec.name: view}
        self.views = {name: views[name] for name in self._order if name in views}

    def statuses(self) -> tuple[ProbeStatus, ...]:
        names, now = self._context.names.without_waiting, self._context.now()
        return tuple(view.status(names, now) for view in self.views.values())

    def shared_families(self) -> Iterable[Family]:
        """The metrics to which the parts of several probes add series."""
        attached = (view for view in self.views.values() if view.state is ProbeState.ATTACHED)
        by_name: dict[str, tuple[Family, dict[LabelSet, int]]] = {}
        for family in (family for view in attached for part in view.parts for family in part.families()):
            by_name.setdefault(family.name, (family, {}))[1].update(zip(family.series, family.columns[0], strict=True))
        return (replace(first, series=tuple(it), columns=[list(it.values())]) for first, it in by_name.values())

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
            if view.totals and topic in view.topics():
                view.totals.forget_labels()
