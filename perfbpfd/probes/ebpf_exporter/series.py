"""From the keys and values of a map to the series that ebpf_exporter would show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fractions import Fraction

from perfbpfd.base.errors import ProbeError, mismatch, suggest
from perfbpfd.host import quiet_maps
from perfbpfd.kernel import bpf
from perfbpfd.outputs.export.metric_types import COUNTER, HISTOGRAM
from perfbpfd.probes.ebpf_exporter.buckets import as_in_go
from perfbpfd.probes.ebpf_exporter.decoders import DECODERS, TOPICS, decimal
from perfbpfd.probes.ebpf_exporter.spec import PREFIX, ExporterSpec, Metric
from perfbpfd.probes.language.columns import LabelSet
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.values import Names

_ONLY_KEY = bytes(4)
_CPU_SIZE = 2
# A key's labels, and the column that its value goes to. A histogram's slot may have none.
Cell = tuple[LabelSet, int | None]


class MapSeries:
    """One metric, for a map of this spec. Raises ProbeError if they do not fit each other."""

    def __init__(self, metric: Metric, spec: bpf.MapSpec) -> None:
        buckets = metric.buckets
        self.metric = metric
        self.name = PREFIX + metric.name
        self.type = HISTOGRAM.name if buckets else COUNTER.name
        self.labels = tuple(label.name for label in (metric.labels[:-1] if buckets else metric.labels))
        self.bounds = tuple(map(Fraction, buckets.bounds if buckets else ()))
        self.bound_texts = tuple(map(as_in_go, buckets.bounds if buckets else ()))
        self.factor = Fraction(buckets.multiplier if buckets else 1)
        # A histogram has a column for each bucket, an empty one for +Inf, and the sum.
        self.width = len(buckets.slots) + 2 if buckets else 1
        self.topics = {TOPICS[each.name] for label in metric.labels for each in label.decoders if each.name in TOPICS}
        self.key_size = sum(label.size + label.padding for label in metric.labels)
        self.counts_records = metric.flush_interval is not None
        self._columns = {slot: column for column, slot in enumerate(buckets.slots if buckets else ())}
        if buckets:
            self._columns[buckets.slots[-1] + 1] = self.width - 1
        self._is_by_cpu = spec.type in bpf.PER_CPU_MAPS and not buckets and self.labels[-1:] == ("cpu",)
        self._check(spec)

    def _check(self, spec: bpf.MapSpec) -> None:
        if self.counts_records:
            if spec.type != bpf.MAP_PERF_EVENT_ARRAY:
                raise mismatch(f"{spec.name} is no perf event array", "remove perf_event_array")
            return
        if spec.type not in bpf.HASHES_AND_ARRAYS or spec.value_size != WORD:
            raise mismatch(f"{spec.name} is no hash or array with values of {WORD} bytes")
        key_size = len(self._key_of(bytes(spec.key_size), 0))
        if self.key_size != key_size:
            message = f"the labels of {spec.name} take {self.key_size} bytes, and its key has {key_size}"
            raise mismatch(message, "make each label's `size` and `padding` those of its field")

    def _key_of(self, key: bytes, cpu: int) -> bytes:
        """The bytes that the labels are cut from. Where only the CPU is a label, or nothing, a key of 0 is left out."""
        has_no_other_label = len(self.metric.labels) == (1 if self._is_by_cpu else 0)
        if key == _ONLY_KEY and has_no_other_label:
            key = b""
        return key + cpu.to_bytes(_CPU_SIZE, "little") if self._is_by_cpu else key

    def entries(self, table: bpf.Map, skip_unused: bool) -> Iterator[tuple[bytes, int]]:
        """Each key with its value: summed over CPUs, or once for each if the last label is `cpu`."""
        for key, raw in quiet_maps.items(table, skip_unused):
            values = memoryview(raw).cast("Q")
            for cpu, value in enumerate(values if self._is_by_cpu else [sum(values)]):
                yield self._key_of(key, cpu), value

    def cell(self, key: bytes, names: Names) -> Cell | None:
        """Where a key's value goes, or None if a regexp drops it. Raises ValueError if it cannot be decoded."""
        texts, start = [], 0
        for label in self.metric.labels:
            text = key[start : start + label.size]
            start += label.size + label.padding
            is_text = bool(text and label.decoders) and label.decoders[0].name == "string"
            # A short record leaves the labels that it lacks empty. A text may end early.
            if len(text) < label.size and not is_text:
                texts.append(b"")
                continue
            for decoder in label.decoders:
                decoded = DECODERS[decoder.name](text, decoder, names)
                if decoded is None:
                    return None
                text = decoded
            texts.append(text)
        column = self._columns.get(decimal(texts.pop())) if self._columns else 0
        return tuple(text.decode(errors="backslashreplace") for text in texts), column


def placeholder_of(name: str, specs: Mapping[int, bpf.MapSpec]) -> int:
    """That of the object's map with this name. Raises ProbeError."""
    placeholders = {spec.name: placeholder for placeholder, spec in specs.items()}
    if name not in placeholders:
        raise mismatch(f'the object has no map "{name}"', suggest(name, placeholders))
    return placeholders[name]


def series_of(exporter: ExporterSpec, specs: Mapping[int, bpf.MapSpec]) -> tuple[tuple[int, MapSeries], ...]:
    """For each metric of a file: its map's placeholder, and its series. Raises ProbeError."""
    found = []
    for metric in exporter.metrics:
        try:
            placeholder = placeholder_of(metric.name, specs)
            found.append((placeholder, MapSeries(metric, specs[placeholder])))
        except ProbeError as error:
            raise error.at(metric.place) from None
    return tuple(found)
