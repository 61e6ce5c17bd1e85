"""Renders a snapshot in Prometheus's text format or in OpenMetrics.

prometheus-client renders the metrics of the daemon's own process. Each family of ours is rendered from a cached
template instead, which is many times faster; a property test checks that the two ways agree.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Iterable, Sequence
from email.message import Message
from fractions import Fraction
from typing import NamedTuple

import prometheus_client
from prometheus_client.openmetrics import exposition as open_metrics_exposition
from prometheus_client.utils import floatToGoString

from perfbpfd.export.family import MOST_EXEMPLAR_CHARACTERS, Exemplar, Family
from perfbpfd.export.metric_types import METRIC_TYPES, bucket_columns
from perfbpfd.export.snapshot import Snapshot
from perfbpfd.language.columns import LabelSet

# The versions that the templates write. They are named here because prometheus-client's own constants and its
# negotiation differ from release to release.
_OPEN_METRICS_VERSION = "1.0.0"
OPEN_METRICS = f"application/openmetrics-text; version={_OPEN_METRICS_VERSION}; charset=utf-8"
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def _prefers_open_metrics(accept: str) -> bool:
    """Whether an Accept header asks for our version of OpenMetrics, and wants it no less than plain text."""
    open_metrics_weight = text_weight = 0.0
    for entry in accept.split(","):
        parsed = Message()
        parsed["Content-Type"] = entry
        try:
            weight = float(str(parsed.get_param("q", "1")))
            version = parsed.get_param("version", _OPEN_METRICS_VERSION)
        except (ValueError, TypeError):
            # A client may send anything, and an entry that makes no sense asks for nothing.
            continue
        media_type = entry.partition(";")[0].strip().lower()
        if media_type == "application/openmetrics-text" and version == _OPEN_METRICS_VERSION:
            open_metrics_weight = max(open_metrics_weight, weight)
        elif media_type == "text/plain":
            text_weight = max(text_weight, weight)
    return open_metrics_weight > 0 and open_metrics_weight >= text_weight


def _escaped(text: str, quotes: bool = True) -> str:
    text = text.replace("\\", "\\\\").replace("\n", "\\n")
    return text.replace('"', '\\"') if quotes else text


def _add_columns(left: Sequence[float], right: Sequence[float]) -> Sequence[float]:
    return list(map(operator.add, left, right))


def _exemplar_text(exemplar: Exemplar, family: Family) -> str:
    """What follows the count on a bucket's line. The longest values are cut until all fit."""
    room = MOST_EXEMPLAR_CHARACTERS - sum(len(name) for name, _ in exemplar.labels)
    values = {}
    for done, (name, value) in enumerate(sorted(exemplar.labels, key=lambda pair: len(pair[1]))):
        share = room // (len(exemplar.labels) - done)
        values[name] = value if len(value) <= share else value[: share - 1] + "…"
        room -= len(values[name])
    pairs = ",".join(f'{name}="{_escaped(values[name])}"' for name, _ in exemplar.labels)
    return f" # {{{pairs}}} {family.scaled([exemplar.value])[0]} {exemplar.time:.3f}"


class _Lines(NamedTuple):
    """Which lines each series of a family has. A template serves for as long as this stays the same."""

    name: str
    labels: tuple[str, ...]
    has_buckets: bool
    bounds: tuple[Fraction, ...]
    has_count: bool
    has_sum: bool

    @classmethod
    def of(cls, family: Family, open_metrics: bool) -> _Lines:
        has_buckets = METRIC_TYPES[family.type].has_buckets
        # OpenMetrics allows no count without a sum.
        has_count = has_buckets and (family.has_sum or not open_metrics)
        return cls(family.name, family.labels, has_buckets, family.bounds, has_count, family.has_sum)


class _Template:
    """A family's lines, with %s in place of each value. Only the lines of new series are ever built."""

    def __init__(self, lines: _Lines) -> None:
        self.lines = lines
        self._bound_texts = [floatToGoString(float(bound)) for bound in lines.bounds]  # type: ignore[no-untyped-call]
        self._bound_texts.append("+Inf")
        self._series: tuple[LabelSet, ...] = ()
        self._text_by_series: dict[LabelSet, str] = {}
        self._text = ""

    def render(self, family: Family, with_exemplars: bool) -> str:
        # Comparing identity first saves comparing every label set at most scrapes.
        if family.series is not self._series and family.series != self._series:
            known = self._text_by_series
            self._text_by_series = {labels: known.get(labels) or self._series_text(labels) for labels in family.series}
            self._text = "".join(self._text_by_series.values())
        self._series = family.series
        if not (with_exemplars and family.exemplars):
            return self._text % tuple(self._values(family))
        values: list[object] = list(self._values(family))
        firsts = dict(zip(family.series, itertools.count(0, len(values) // len(family.series))))
        for (labels, bucket), exemplar in family.exemplars.items():
            values[firsts[labels] + bucket] = f"{values[firsts[labels] + bucket]}{_exemplar_text(exemplar, family)}"
        return self._text % tuple(values)

    def _series_text(self, label_values: LabelSet) -> str:
        metric = self.lines.name
        pairs = [
            f'{name}="{_escaped(value)}"'.replace("%", "%%")
            for name, value in zip(self.lines.labels, label_values, strict=True)
        ]
        braces = "{" + ",".join(pairs) + "}" if pairs else ""
        if not self.lines.has_buckets:
            return f"{metric}{braces} %s\n"
        before_le = "".join(pair + "," for pair in pairs)
        texts = [f'{metric}_bucket{{{before_le}le="{bound}"}} %s\n' for bound in self._bound_texts]
        if self.lines.has_count:
            texts.append(f"{metric}_count{braces} %s\n")
        if self.lines.has_sum:
            texts.append(f"{metric}_sum{braces} %s\n")
        return "".join(texts)

    def _values(self, family: Family) -> Iterable[float]:
        """The family's numbers, in the order of the template's lines."""
        if not self.lines.has_buckets:
            return family.scaled(family.columns[0])
        # A snapshot's buckets are separate counts, and the exported ones are cumulative.
        columns: list[Sequence[float]] = list(itertools.accumulate(bucket_columns(family), _add_columns))
        if self.lines.has_count:
            columns.append(columns[-1])
        if self.lines.has_sum:
            columns.append(family.scaled(family.columns[-1]))
        return itertools.chain.from_iterable(zip(*columns, strict=True))


class Exposition:
    """Renders scrapes, and keeps the templates from one to the next. Any thread may call it."""

    def __init__(self) -> None:
        self._process_metrics = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self._process_metrics)
        self._templates: dict[str, _Template] = {}
        self._lock = threading.Lock()

    def families(self, families: Iterable[Family], open_metrics: bool) -> str:
        """The text of these families. The templates of all others are forgotten."""
        parts = []
        used: dict[str, _Template] = {}
        with self._lock:
            for family in families:
                if not family.series:
                    continue
                lines = _Lines.of(family, open_metrics)
                template = self._templates.get(family.name)
                if template is None or template.lines != lines:
                    template = _Template(lines)
                used[family.name] = template
                name = METRIC_TYPES[family.type].family_name(family.name) if open_metrics else family.name
                help_text = _escaped(family.help, quotes=open_metrics)
                parts.append(f"# HELP {name} {help_text}\n# TYPE {name} {family.type}\n")
                parts.append(template.render(family, with_exemplars=open_metrics))
            self._templates = used
        return "".join(parts)

    def render(self, snapshot: Snapshot, accept: str) -> tuple[bytes, str]:
        """The body of a scrape and its content type, given the request's Accept header."""
        open_metrics = _prefers_open_metrics(accept)
        body = self.families(snapshot.all_families(), open_metrics).encode(errors="replace")
        # The library's part goes last, because in OpenMetrics it ends with "# EOF".
        if open_metrics:
            ending = open_metrics_exposition.generate_latest(self._process_metrics)  # type: ignore[no-untyped-call]
            return body + ending, OPEN_METRICS
        return body + prometheus_client.generate_latest(self._process_metrics), TEXT_FORMAT
