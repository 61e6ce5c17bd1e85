"""Renders metrics in Prometheus's protobuf format, which alone has native histograms and the times that series began.

The enums have the numbers of the fields in client_model's metrics.proto.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum

from prometheus_client.registry import CollectorRegistry

from perfbpfd.outputs.export.family import Exemplar, Family, NativeBuckets
from perfbpfd.outputs.export.metric_types import COUNTER, GAUGE, HISTOGRAM, cumulative_columns
from perfbpfd.outputs.export.negotiation import NativeLayout
from perfbpfd.outputs.export.protobuf import delimited, double, nested, number, text, zigzag
from perfbpfd.probes.language.columns import LabelSet
from perfbpfd.probes.language.native_buckets import SCHEMA

_FamilyField = IntEnum("_FamilyField", {"NAME": 1, "HELP": 2, "TYPE": 3, "METRIC": 4})
_MetricField = IntEnum("_MetricField", {"LABEL": 1, "GAUGE": 2, "COUNTER": 3, "HISTOGRAM": 7})
_LabelField = IntEnum("_LabelField", {"NAME": 1, "VALUE": 2})
# A gauge has only the first.
_CounterField = IntEnum("_CounterField", {"VALUE": 1, "CREATED": 3})
_HistogramField = IntEnum(
    "_HistogramField",
    {"COUNT": 1, "SUM": 2, "BUCKET": 3, "SCHEMA": 5, "ZERO_COUNT": 7, "SPAN": 12, "DELTA": 13, "CREATED": 15},
)
# The field of a histogram for exemplars that are in no classic bucket.
_NATIVE_EXEMPLAR_FIELD = 16
_BucketField = IntEnum("_BucketField", {"CUMULATIVE_COUNT": 1, "UPPER_BOUND": 2, "EXEMPLAR": 3})
_SpanField = IntEnum("_SpanField", {"OFFSET": 1, "LENGTH": 2})
_ExemplarField = IntEnum("_ExemplarField", {"LABEL": 1, "VALUE": 2, "TIME": 3})
_TimeField = IntEnum("_TimeField", {"SECONDS": 1, "NANOSECONDS": 2})
_TYPE_NUMBERS = {COUNTER.name: 0, GAUGE.name: 1, HISTOGRAM.name: 4}

_DOUBLE = struct.Struct("<d")


def _labels(field: int, pairs: Iterable[tuple[str, str]]) -> bytes:
    return b"".join(
        nested(field, text(_LabelField.NAME, name), text(_LabelField.VALUE, value)) for name, value in pairs
    )


@functools.lru_cache(maxsize=256)
def _time(field: int, unix_time: float) -> bytes:
    """Nothing for 0, which stands for a time that is not known."""
    seconds, fraction = divmod(unix_time, 1)
    parts = number(_TimeField.SECONDS, int(seconds)), number(_TimeField.NANOSECONDS, int(fraction * 1e9))
    return nested(field, *parts) if unix_time else b""


def _single_value(type_: str, labels: bytes, began: float, value: float) -> bytes:
    """A counter's or a gauge's series. The value is its last 8 bytes."""
    if type_ == COUNTER.name:
        sample = nested(_MetricField.COUNTER, _time(_CounterField.CREATED, began), double(_CounterField.VALUE, value))
    else:
        sample = nested(_MetricField.GAUGE, double(_CounterField.VALUE, value))
    return nested(_FamilyField.METRIC, labels, sample)


def _family(name: str, type_: str, help_: str, series: Iterable[bytes]) -> bytes:
    heading = (
        text(_FamilyField.NAME, name),
        text(_FamilyField.HELP, help_),
        number(_FamilyField.TYPE, _TYPE_NUMBERS[type_]),
    )
    return delimited(b"".join(itertools.chain(heading, series)))


def _bucket(count: int, bound: float, exemplar: bytes = b"") -> bytes:
    parts = number(_BucketField.CUMULATIVE_COUNT, count), double(_BucketField.UPPER_BOUND, bound), exemplar
    return nested(_HistogramField.BUCKET, *parts)


def _exemplar(field: int, exemplar: Exemplar, family: Family) -> bytes:
    return nested(
        field,
        _labels(_ExemplarField.LABEL, exemplar.fitting_labels()),
        double(_ExemplarField.VALUE, family.scaled([exemplar.value])[0]),
        _time(_ExemplarField.TIME, exemplar.time),
    )


def _classic_buckets(family: Family, cumulative: Sequence[Sequence[int]]) -> list[list[bytes]]:
    """For each bucket, its field in each series. Prometheus takes a native histogram's exemplars from these too."""
    bounds = [*map(float, family.bounds), math.inf]
    columns = []
    for bound, counts in zip(bounds, cumulative, strict=True):
        by_count = {count: _bucket(count, bound) for count in set(counts)}
        columns.append([by_count[count] for count in counts])
    rows = dict(zip(family.series, itertools.count())) if family.exemplars else {}
    for (labels, bucket), exemplar in family.exemplars.items():
        row = rows[labels]
        field = _exemplar(_BucketField.EXEMPLAR, exemplar, family)
        columns[bucket][row] = _bucket(cumulative[bucket][row], bounds[bucket], field)
    return columns


def _native_exemplars(family: Family) -> list[bytes]:
    """For each series, the fields with its exemplars when it has no classic buckets to hold them."""
    fields = dict.fromkeys(family.series, b"")
    for (labels, _), exemplar in family.exemplars.items():
        fields[labels] += _exemplar(_NATIVE_EXEMPLAR_FIELD, exemplar, family)
    return list(fields.values())


def _span(offset: int, length: int) -> bytes:
    return nested(_HistogramField.SPAN, number(_SpanField.OFFSET, zigzag(offset)), number(_SpanField.LENGTH, length))


def _native_buckets(native: NativeBuckets, row: int) -> bytes:
    """A span is a run of buckets that have hits, and says how many lie between it and the run before."""
    spans: list[list[int]] = []
    deltas, next_index, last_count = [], 0, 0
    for index, column in native.columns.items():
        if count := column[row]:
            if index != next_index or not spans:
                spans.append([index - next_index, 0])
            spans[-1][1] += 1
            deltas.append(number(_HistogramField.DELTA, zigzag(count - last_count)))
            next_index, last_count = index + 1, count
    heading = number(_HistogramField.SCHEMA, zigzag(SCHEMA)) + number(_HistogramField.ZERO_COUNT, native.zeros[row])
    # Without a span, Prometheus would not know that a histogram with no hits is a native one.
    return b"".join((heading, *itertools.starmap(_span, spans or [[0, 0]]), *deltas))


def _histograms(
    family: Family, labels: Sequence[bytes], began: Sequence[float], with_classic: bool = True
) -> Iterator[bytes]:
    cumulative = cumulative_columns(family)
    # Prometheus would show a sum that is left out as 0.
    sums = family.scaled(family.columns[-1]) if family.has_sum else [math.nan] * len(labels)
    columns = _classic_buckets(family, cumulative) if with_classic else [_native_exemplars(family)]
    for row, fields in enumerate(zip(*columns, strict=True)):
        histogram = nested(
            _MetricField.HISTOGRAM,
            number(_HistogramField.COUNT, cumulative[-1][row]),
            double(_HistogramField.SUM, sums[row]),
            *fields,
            _native_buckets(family.native, row) if family.native else b"",
            _time(_HistogramField.CREATED, began[row]),
        )
        yield nested(_FamilyField.METRIC, labels[row], histogram)


class _Template:
    """The bytes with which each series of a family begins. Only those of new series are ever built."""

    def __init__(self) -> None:
        self._heading: tuple[str, LabelSet] | None = None
        self._series: tuple[LabelSet, ...] = ()
        self._began: tuple[float, ...] = ()
        self._beginnings: list[bytes] = []

    def render(self, family: Family, layout: NativeLayout) -> bytes:
        began = family.began or (0.0,) * len(family.series)
        heading = family.type, family.labels
        if (heading, family.series, began) != (self._heading, self._series, self._began):
            old_keys = zip(self._series, self._began, strict=True)
            known = dict(zip(old_keys, self._beginnings, strict=True)) if heading == self._heading else {}
            keys = zip(family.series, began, strict=True)
            self._beginnings = [known.get(key) or self._beginning(family, *key) for key in keys]
        self._heading, self._series, self._began = heading, family.series, began
        if family.native and layout is NativeLayout.APART:
            native = _histograms(family, self._beginnings, began, with_classic=False)
            classic = _histograms(replace(family, native=None), self._beginnings, began)
            return b"".join(_family(family.name, family.type, family.help, each) for each in (native, classic))
        series: Iterable[bytes]
        if family.type == HISTOGRAM.name:
            series = _histograms(family, self._beginnings, began)
        else:
            values = map(_DOUBLE.pack, family.scaled(family.columns[0]))
            series = itertools.chain.from_iterable(zip(self._beginnings, values, strict=True))
        return _family(family.name, family.type, family.help, series)

    @staticmethod
    def _beginning(family: Family, label_values: LabelSet, began: float) -> bytes:
        """Of a histogram, the labels. Of any other series, all but its value."""
        labels = _labels(_MetricField.LABEL, zip(family.labels, label_values, strict=True))
        return (
            labels if family.type == HISTOGRAM.name else _single_value(family.type, labels, began, 0)[: -_DOUBLE.size]
        )


class ProtobufFormat:
    """Renders families, and keeps their templates from one scrape to the next."""

    def __init__(self) -> None:
        self._templates: dict[str, _Template] = {}

    def families(self, families: Iterable[Family], layout: NativeLayout = NativeLayout.TOGETHER) -> bytes:
        """The templates of all others are forgotten."""
        shown = [family for family in families if family.series]
        self._templates = {family.name: self._templates.get(family.name) or _Template() for family in shown}
        return b"".join(self._templates[family.name].render(family, layout) for family in shown)


def library_families(registry: CollectorRegistry) -> bytes:
    """The counters and gauges that prometheus-client collects. It has no protobuf format of its own."""
    families = []
    for metric in registry.collect():
        series = [
            _single_value(metric.type, _labels(_MetricField.LABEL, sample.labels.items()), 0, sample.value)
            for sample in metric.samples
        ]
        families.append(_family(metric.samples[0].name, metric.type, metric.documentation, series))
    return b"".join(families)
