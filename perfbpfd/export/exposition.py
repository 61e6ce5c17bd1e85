"""Prometheus's text format and OpenMetrics.

prometheus-client negotiates and renders the process's own metrics. Families are rendered from one
cached template each, which is many times faster; a property test holds the two equal.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from perfbpfd.export.books import book_families
from perfbpfd.export.snapshot import Family, Snapshot
from perfbpfd.language.columns import LabelSet


def _escaped(text: str, quotes: bool = True) -> str:
    text = text.replace("\\", "\\\\").replace("\n", "\\n")
    return text.replace('"', '\\"') if quotes else text


def _values(family: Family, counts: bool) -> Iterable[float]:
    if family.type != "histogram":
        return family.scaled(family.columns[0])
    buckets = family.columns[: len(family.bounds) + 1]
    columns: list[Sequence[float]] = list(itertools.accumulate(buckets, lambda a, b: list(map(operator.add, a, b))))
    if counts:
        columns.append(columns[-1])
    if family.has_sum:
        columns.append(family.scaled(family.columns[-1]))
    return itertools.chain.from_iterable(zip(*columns, strict=True))


@dataclass
class _Template:
    """A family's lines with %s for each value."""

    shape: object
    series: tuple[LabelSet, ...] = ()
    text: str = ""
    parts: dict[LabelSet, str] = field(default_factory=dict)

    def fit(self, family: Family, counts: bool) -> str:
        if family.series is not self.series and family.series != self.series:
            bounds = [floatToGoString(float(bound)) for bound in family.bounds] + ["+Inf"]  # type: ignore[no-untyped-call]
            known = self.parts
            self.parts = {
                labels: known.get(labels) or _lines(family, labels, bounds, counts) for labels in family.series
            }
            self.text = "".join(self.parts.values())
        self.series = family.series
        return self.text


def _lines(family: Family, labels: LabelSet, bounds: list[str], counts: bool) -> str:
    pairs = [
        f'{name}="{_escaped(value)}"'.replace("%", "%%") for name, value in zip(family.labels, labels, strict=True)
    ]
    braces = "{" + ",".join(pairs) + "}" if pairs else ""
    if family.type != "histogram":
        return f"{family.name}{braces} %s\n"
    opening = "".join(pair + "," for pair in pairs)
    lines = [f'{family.name}_bucket{{{opening}le="{bound}"}} %s\n' for bound in bounds]
    lines += [f"{family.name}_count{braces} %s\n"] * counts + [f"{family.name}_sum{braces} %s\n"] * family.has_sum
    return "".join(lines)


class Exposition:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._templates: dict[str, _Template] = {}
        self._lock = threading.Lock()

    def families(self, families: Iterable[Family], open_metrics: bool) -> str:
        parts = []
        templates: dict[str, _Template] = {}
        with self._lock:
            for family in families:
                if not family.series:
                    continue
                # OpenMetrics allows no count without a sum.
                counts = family.type == "histogram" and (family.has_sum or not open_metrics)
                shape = family.type, family.labels, family.bounds, family.has_sum, counts
                known = self._templates.get(family.name)
                template = templates[family.name] = known if known and known.shape == shape else _Template(shape)
                name = family.name.removesuffix("_total") if open_metrics and family.type == "counter" else family.name
                parts.append(f"# HELP {name} {_escaped(family.help, open_metrics)}\n# TYPE {name} {family.type}\n")
                parts.append(template.fit(family, counts) % tuple(_values(family, counts)))
            self._templates = templates
        return "".join(parts)

    def render(self, snapshot: Snapshot, accept: str) -> tuple[bytes, str]:
        """The body and its content type."""
        try:
            encode, content_type = choose_encoder(accept)
        except ValueError:
            encode, content_type = choose_encoder("")
        own = (family for probe in snapshot.probes for family in probe.families)
        families = itertools.chain(own, book_families(snapshot.probes), snapshot.families)
        text = self.families(families, "openmetrics" in content_type)
        return text.encode(errors="replace") + encode(self._registry), content_type
