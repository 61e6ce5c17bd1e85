"""The daemon's answers to the front's questions. They are made from snapshots and profiles alone."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Collection
from http import HTTPStatus

from perfbpfd.base.errors import ProbeState, Reason
from perfbpfd.outputs.export import page
from perfbpfd.outputs.export.exposition import Exposition
from perfbpfd.outputs.export.negotiation import NativeLayout, ScrapeFormat
from perfbpfd.outputs.export.snapshot import Snapshot
from perfbpfd.outputs.serve.messages import NO_ANSWER, Question, Response, Subject, plain
from perfbpfd.outputs.serve.profile_source import ProfileSource
from perfbpfd.outputs.serve.profiles import profile_response


class Readiness(enum.Enum):
    """What /-/ready answers. It needs no password, so it names no probe."""

    READY = plain(HTTPStatus.OK, "Ready")
    STARTING = plain(HTTPStatus.SERVICE_UNAVAILABLE, "Starting")
    NO_PROBE_RUNS = plain(HTTPStatus.SERVICE_UNAVAILABLE, "No probe can run; see perfbpfd status")

    @classmethod
    def of_probes(cls, reasons: Collection[Reason]) -> Readiness:
        """That of a daemon that has tried each probe. One that waits for a module or a binary counts neither way."""
        has_failed = [each.state is ProbeState.FAILED for each in reasons if each not in (Reason.MODULE, Reason.BINARY)]
        return cls.NO_PROBE_RUNS if has_failed and all(has_failed) else cls.READY


class Answers:
    """`snapshot` gives None if there is no whole one. Any thread may ask, and may have to wait."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot | None],
        profiles: ProfileSource,
        readiness: Callable[[], Readiness],
    ) -> None:
        self._snapshot = snapshot
        self._profiles = profiles
        self._readiness = readiness
        self._exposition = Exposition()

    def to(self, question: Question, client_left: threading.Event) -> Response:
        match question.subject, question.arguments:
            case Subject.HEALTHY, ():
                return plain(HTTPStatus.OK, "Healthy")
            case Subject.READY, ():
                return self._readiness().value
            case Subject.PROFILE, (_, _):
                return profile_response(self._profiles, client_left, *question.arguments)
            case Subject.STATUS_PAGE, () if snapshot := self._snapshot():
                return Response(HTTPStatus.OK, page.status_page(snapshot), "text/html; charset=utf-8", page.POLICY)
            case Subject.METRICS, (format_name, layout_name):
                format_, layout = ScrapeFormat.__members__.get(format_name), NativeLayout.__members__.get(layout_name)
                if format_ and layout and (snapshot := self._snapshot()):
                    return Response(HTTPStatus.OK, self._exposition.render(snapshot, format_, layout), format_.value)
        return NO_ANSWER
