"""Renders metrics in Prometheus's text format or in OpenMetrics.

Each family is rendered from a cached template, which is many times faster than prometheus-client. A property test
checks that the two agree.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from prometheus_client.registry import CollectorRegistry
from prometheus_client.utils import floatToGoString

from perfbpfd.outputs.export.family import Exemplar, Family
from perfbpfd.outputs.export.metric_types import COUNTER, METRIC_TYPES, cumulative_columns
from perfbpfd.probes.language.columns import LabelSet


def _escaped(text: str, quotes: bool = True) -> str:
    text = text.replace("\\", "\\\\").replace("\n", "\\n")
    return text.replace('"', '\\"') if quotes else text


def _exemplar_text(exemplar: Exemplar, family: Family) -> str:
    """What follows the count on a bucket's line."""
    # Prometheus counts the backslashes too, and drops an exemplar that is too long.
    labels = exemplar.fitting_labels(length=lambda value: len(_escaped(value)))
    pairs = ",".join(f'{name}="{_escaped(value)}"' for name, value in labels)
    return f" # {{{pairs}}} {family.scaled([exemplar.value])[0]} {exemplar.time:.3f}"


class _Lines(NamedTuple):
    """Which lines each series of a family has. A template serves for as long as this stays the same."""

    name: str
    labels: tuple[str, ...]
    has_buckets: bool
    bounds: tuple[Fraction, ...]
    has_count: bool
    has_sum: bool
    bound_texts: tuple[str, ...]

    @classmethod
    def of(cls, family: Family, open_metrics: bool) -> _Lines:
        has_buckets = METRIC_TYPES[family.type].has_buckets
        # Without a sum, OpenMetrics has the count in a family of its own.
        has_count = has_buckets and (family.has_sum or not open_metrics)
        return cls(
            family.name, family.labels, has_buckets, family.bounds, has_count, family.has_sum, family.bound_texts
        )


def _count_of(histogram: Family) -> Family:
    """A histogram's `_count` as a metric of its own."""
    counts = cumulative_columns(histogram)[-1]
    return Family(f"{histogram.name}_count", COUNTER.name, histogram.help, histogram.labels, histogram.series, [counts])


def _open_metrics_families(family: Family) -> list[tuple[str, str, Family]]:
    """The name, the type and the samples of each family that OpenMetrics makes of a metric.

    What its rules forbid gets the type `unknown`, so that a scraper has the same series as in the other formats.
    """
    type_ = METRIC_TYPES[family.type]
    # It allows no histogram that has a count but no sum.
    if type_.has_buckets and not family.has_sum:
        count = _count_of(family)
        return [(f"{family.name}_bucket", "unknown", family), (count.name, "unknown", count)]
    # It allows no counter whose name lacks _total, and ebpf_exporter's files have such.
    has_usual_ending = family.name.endswith(type_.name_suffix)
    return [(type_.family_name(family.name), family.type if has_usual_ending else "unknown", family)]


class _Template:
    """A family's lines, with %s in place of each value. Only the lines of new series are ever built."""

    def __init__(self, lines: _Lines) -> None:
        self.lines = lines
        usual_texts = (floatToGoString(float(bound)) for bound in lines.bounds)  # type: ignore[no-untyped-call]
        self._bound_texts = [*(lines.bound_texts or usual_texts), "+Inf"]
        self._series: tuple[LabelSet, ...] = ()
        self._text = ""
        # The length of each series' part of the text. A string for each would take several times the memory.
        self._lengths = array.array("I")

    def render(self, family: Family, with_exemplars: bool) -> str:
        # Comparing identity first saves comparing every label set at most scrapes.
        if family.series is not self._series and family.series != self._series:
            self._rebuild_for(family.series)
        self._series = family.series
        if not (with_exemplars and family.exemplars):
            return self._text % tuple(self._values(family))
        values: list[object] = list(self._values(family))
        firsts = dict(zip(family.series, itertools.count(0, len(values) // len(family.series))))
        for (labels, bucket), exemplar in family.exemplars.items():
            values[firsts[labels] + bucket] = f"{values[firsts[labels] + bucket]}{_exemplar_text(exemplar, family)}"
        return self._text % tuple(values)

    def _rebuild_for(self, series: tuple[LabelSet, ...]) -> None:
        """Make the text fit these series. Mostly new ones have only been added at the end."""
        if series[: len(self._series)] == self._series:
            texts = [self._series_text(labels) for labels in series[len(self._series) :]]
        else:
            spans = itertools.pairwise(itertools.accumulate(self._lengths, initial=0))
            known = {labels: self._text[start:end] for labels, (start, end) in zip(self._series, spans, strict=True)}
            texts = [known.get(labels) or self._series_text(labels) for labels in series]
            self._text, self._lengths = "", array.array("I")
        self._text += "".join(texts)
        self._lengths.extend(map(len, texts))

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
        columns: list[Sequence[float]] = list(cumulative_columns(family))
        if self.lines.has_count:
            columns.append(columns[-1])
        if self.lines.has_sum:
            columns.append(family.scaled(family.columns[-1]))
        return itertools.chain.from_iterable(zip(*columns, strict=True))


class TextFormat:
    """Renders families, and keeps their templates from one scrape to the next."""

    def __init__(self) -> None:
        self._templates: dict[str, _Template] = {}

    def families(self, families: Iterable[Family], open_metrics: bool) -> str:
        """The templates of all others are forgotten."""
        parts = []
        used: dict[str, _Template] = {}
        for metric in families:
            if not metric.series:
                continue
            written = _open_metrics_families(metric) if open_metrics else [(metric.name, metric.type, metric)]
            for name, type_, family in written:
                lines = _Lines.of(family, open_metrics)
                template = self._templates.get(family.name)
                if template is None or template.lines != lines:
                    template = _Template(lines)
                used[family.name] = template
                parts.append(f"# HELP {name} {_escaped(family.help, quotes=open_metrics)}\n# TYPE {name} {type_}\n")
                parts.append(template.render(family, with_exemplars=open_metrics))
        self._templates = used
        return "".join(parts)


def library_lines(registry: CollectorRegistry) -> str:
    """Counters and gauges of prometheus-client's that have no labels. Its own renderer would bring in a web server."""
    lines = []
    for metric in registry.collect():
        [sample] = metric.samples
        value = floatToGoString(sample.value)  # type: ignore[no-untyped-call]
        lines += [f"# HELP {sample.name} {metric.documentation}", f"# TYPE {sample.name} {metric.type}"]
        lines.append(f"{sample.name} {value}")
    return "".join(f"{line}\n" for line in lines)
