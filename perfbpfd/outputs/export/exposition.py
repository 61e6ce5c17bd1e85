"""Renders a snapshot as the body of a scrape, with prometheus-client's metrics of the daemon's own process."""

from __future__ import annotations

import threading

from prometheus_client.openmetrics import exposition as open_metrics_exposition
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import CollectorRegistry

from perfbpfd.outputs.export.negotiation import NativeLayout, ScrapeFormat
from perfbpfd.outputs.export.protobuf_format import ProtobufFormat, library_families
from perfbpfd.outputs.export.snapshot import Snapshot
from perfbpfd.outputs.export.text_format import TextFormat, library_lines


class Exposition:
    """Keeps what is the same from one scrape to the next. Any thread may call it."""

    def __init__(self) -> None:
        self._process_metrics = CollectorRegistry()
        ProcessCollector(registry=self._process_metrics)
        self._text = TextFormat()
        self._protobuf = ProtobufFormat()
        self._lock = threading.Lock()

    def render(self, snapshot: Snapshot, format_: ScrapeFormat, layout: NativeLayout = NativeLayout.TOGETHER) -> bytes:
        open_metrics = format_ is ScrapeFormat.OPEN_METRICS
        with self._lock:
            if format_ is ScrapeFormat.PROTOBUF:
                body = self._protobuf.families(snapshot.all_families(), layout)
                return body + library_families(self._process_metrics)
            body = self._text.families(snapshot.all_families(), open_metrics).encode(errors="replace")
        # The library's part goes last, because in OpenMetrics it ends with "# EOF".
        if open_metrics:
            ending: bytes = open_metrics_exposition.generate_latest(self._process_metrics)  # type: ignore[no-untyped-call]
            return body + ending
        return body + library_lines(self._process_metrics).encode()
