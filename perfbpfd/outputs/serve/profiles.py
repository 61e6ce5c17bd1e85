"""The answers to /profile/NAME."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from http import HTTPStatus

from perfbpfd.base.errors import HostError, NoProfile, Stopped
from perfbpfd.outputs.export import flame_graph
from perfbpfd.outputs.export.profile import Profile
from perfbpfd.outputs.export.profile_formats import FORMATS
from perfbpfd.outputs.serve.messages import NO_ANSWER, Response, plain

MOST_SECONDS = 600
# Each request holds a thread and a copy of its profile.
MOST_REQUESTS = 8


class ProfileRoute:
    """`profile` gives a probe's profile by its name."""

    def __init__(self, profile: Callable[[str], Profile]) -> None:
        self._profile = profile
        self._room = threading.Semaphore(MOST_REQUESTS)

    def get(self, client_left: threading.Event, name: str, format_: str, seconds: str | None = None) -> Response:
        if format_ not in FORMATS:
            return plain(HTTPStatus.BAD_REQUEST, f"format must be one of: {', '.join(FORMATS)}")
        if seconds is not None and not (
            re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?", seconds) and 0 < float(seconds) <= MOST_SECONDS
        ):
            return plain(HTTPStatus.BAD_REQUEST, f"seconds must be a number above 0, and at most {MOST_SECONDS}")
        if not self._room.acquire(blocking=False):
            message = f"{MOST_REQUESTS} requests for profiles are under way; try again when one has ended"
            return plain(HTTPStatus.TOO_MANY_REQUESTS, message)
        try:
            profile = self._profile(name)
            if seconds:
                if client_left.wait(float(seconds)):
                    return NO_ANSWER
                profile = self._profile(name).since(profile)
            render, content_type, _ = FORMATS[format_]
            return Response(HTTPStatus.OK, render(profile), content_type, flame_graph.policy(), format_ == "pprof")
        except NoProfile as error:
            return plain(HTTPStatus.NOT_FOUND, str(error))
        except (HostError, Stopped):
            return NO_ANSWER
        finally:
            self._room.release()
