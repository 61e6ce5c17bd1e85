"""The formats of a scrape, and which of them a client's headers ask for."""

from __future__ import annotations

import enum
import re
from email.message import Message


class ScrapeFormat(enum.Enum):
    """Each value is a content type. Of two that a client wants equally, the earlier one is served.

    The versions are named here because prometheus-client's constants and negotiation differ from release to release.
    """

    PROTOBUF = "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited"
    OPEN_METRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
    TEXT = "text/plain; version=0.0.4; charset=utf-8"


class NativeLayout(enum.Enum):
    """Where protobuf has the classic buckets of a native histogram."""

    # In the same series, as the format intends. The scraper takes the kind that it wants.
    TOGETHER = enum.auto()
    # In a second family of the same name.
    APART = enum.auto()


def native_layout(user_agent: str) -> NativeLayout:
    """The layout in which a scraper finds the classic buckets.

    Before 3.8, Prometheus overlooks those of a native histogram, even if it then drops the native ones and so stores
    nothing. Other scrapers would take a second family for a duplicate.
    """
    found = re.match(r"Prometheus/(\d{1,4})\.(\d{1,4})", user_agent)
    return NativeLayout.APART if found and (int(found[1]), int(found[2])) < (3, 8) else NativeLayout.TOGETHER


def _weights(header: str) -> list[tuple[str, Message, float]]:
    """For each entry of a header like Accept: its name, its parameters and its q-value."""
    entries = []
    for text in header.split(","):
        parameters = Message()
        parameters["Content-Type"] = text
        try:
            weight = float(str(parameters.get_param("q", "1")))
        except (ValueError, TypeError):
            # A client may send anything, and an entry that makes no sense asks for nothing.
            continue
        if weight >= 0:
            entries.append((text.partition(";")[0].strip().lower(), parameters, weight))
    return entries


def _format_of(media_type: str, parameters: Message) -> ScrapeFormat | None:
    if media_type == "application/vnd.google.protobuf":
        asked = parameters.get_param("proto"), parameters.get_param("encoding")
        return ScrapeFormat.PROTOBUF if asked == ("io.prometheus.client.MetricFamily", "delimited") else None
    if media_type == "application/openmetrics-text":
        return ScrapeFormat.OPEN_METRICS if parameters.get_param("version", "1.0.0") == "1.0.0" else None
    return ScrapeFormat.TEXT if media_type == "text/plain" else None


def negotiate(accept: str) -> ScrapeFormat:
    """The format with the highest q-value. A wildcard stands for the text format, which is also the default."""
    wanted: dict[ScrapeFormat, float] = {}
    of_wildcards = 0.0
    for media_type, parameters, weight in _weights(accept):
        if format_ := _format_of(media_type, parameters):
            wanted[format_] = max(wanted.get(format_, 0), weight)
        elif media_type in ("*/*", "text/*"):
            of_wildcards = max(of_wildcards, weight)
    wanted.setdefault(ScrapeFormat.TEXT, of_wildcards)
    best = max(ScrapeFormat, key=lambda format_: wanted.get(format_, 0))
    return best if wanted.get(best) else ScrapeFormat.TEXT


def accepts_gzip(accept_encoding: str) -> bool:
    return any(name == "gzip" and weight > 0 for name, _, weight in _weights(accept_encoding))
