"""The daemon's answers to the front's questions. They are made from snapshots and profiles alone."""

from __future__ import annotations

import threading
from collections.abc import Callable
from http import HTTPStatus

from perfbpfd.outputs.export import page
from perfbpfd.outputs.export.exposition import Exposition
from perfbpfd.outputs.export.negotiation import NativeLayout, ScrapeFormat
from perfbpfd.outputs.export.profile import Profile
from perfbpfd.outputs.export.snapshot import Snapshot
from perfbpfd.outputs.serve.messages import NO_ANSWER, Question, Response, Subject, plain
from perfbpfd.outputs.serve.profiles import ProfileRoute


class Answers:
    """`snapshot` gives None if there is no whole one. Any thread may ask, and may have to wait."""

    def __init__(
        self, snapshot: Callable[[], Snapshot | None], profile: Callable[[str], Profile], is_ready: Callable[[], bool]
    ) -> None:
        self._snapshot = snapshot
        self._profiles = ProfileRoute(profile)
        self._is_ready = is_ready
        self._exposition = Exposition()

    def to(self, question: Question, client_left: threading.Event) -> Response:
        match question.subject, question.arguments:
            case Subject.HEALTHY, ():
                return plain(HTTPStatus.OK, "Healthy")
            case Subject.READY, () if self._is_ready():
                return plain(HTTPStatus.OK, "Ready")
            case Subject.READY, ():
                return plain(HTTPStatus.SERVICE_UNAVAILABLE, "Starting")
            case Subject.PROFILE, (_, _) | (_, _, _):
                return self._profiles.get(client_left, *question.arguments)
            case Subject.STATUS_PAGE, () if snapshot := self._snapshot():
                return Response(HTTPStatus.OK, page.status_page(snapshot), "text/html; charset=utf-8", page.POLICY)
            case Subject.METRICS, (format_name, layout_name):
                format_, layout = ScrapeFormat.__members__.get(format_name), NativeLayout.__members__.get(layout_name)
                if format_ and layout and (snapshot := self._snapshot()):
                    return Response(HTTPStatus.OK, self._exposition.render(snapshot, format_, layout), format_.value)
        return NO_ANSWER
