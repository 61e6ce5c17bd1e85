"""The answers to /profile/NAME."""

from __future__ import annotations

import re
import threading
from http import HTTPStatus
from urllib.parse import parse_qsl

from perfbpfd.base import quantities
from perfbpfd.base.errors import HostError, NoProfile, NotOutstanding, Stopped
from perfbpfd.outputs.export import flame_graph
from perfbpfd.outputs.export.profile_formats import FORMATS
from perfbpfd.outputs.serve.messages import NO_ANSWER, Response, plain
from perfbpfd.outputs.serve.profile_source import Busy, ProfileSource

MOST_SECONDS = 600


def profile_response(source: ProfileSource, client_left: threading.Event, name: str, query: str) -> Response:
    given = dict(parse_qsl(query, keep_blank_values=True))
    format_, seconds = FORMATS.get(given.get("format", "pprof")), given.get("seconds")
    older = quantities.seconds_or_duration(given.get("older", "0"))
    if older is None:
        return plain(HTTPStatus.BAD_REQUEST, "older must be a duration, such as 60s or 5m")
    if format_ is None:
        return plain(HTTPStatus.BAD_REQUEST, f"format must be one of: {', '.join(FORMATS)}")
    if seconds is None and format_.needs_window:
        return plain(HTTPStatus.BAD_REQUEST, f"format={format_.name} needs seconds; scrape the profile as a delta")
    if seconds is not None and not (
        re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?", seconds) and 0 < float(seconds) <= MOST_SECONDS
    ):
        return plain(HTTPStatus.BAD_REQUEST, f"seconds must be a number above 0, and at most {MOST_SECONDS}")
    try:
        with source.request(name, older) as request:
            if seconds:
                source.begin_window(request)
                client_left.wait(float(seconds))
            if client_left.is_set():
                return NO_ANSWER
            body, plain_size = source.encode(request, format_)
    except Busy as error:
        return plain(HTTPStatus.TOO_MANY_REQUESTS, str(error))
    except NotOutstanding as error:
        return plain(HTTPStatus.BAD_REQUEST, str(error))
    except NoProfile as error:
        return plain(HTTPStatus.NOT_FOUND, str(error))
    except (HostError, Stopped):
        return NO_ANSWER
    heading = format_.content_type, flame_graph.policy(), format_.is_gzip
    return Response(HTTPStatus.OK, body, *heading, None if format_.is_gzip else plain_size)
