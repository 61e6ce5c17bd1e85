"""Finding a probe's journal among the `contents` that version 1 stored under its name, and converting it."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf, cpus
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.measures import measures
from perfbpfd.running.state import names
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.journal import Contents
from perfbpfd.running.state.store import Store
from perfbpfd.running.state.v1.journal import OldJournal
from perfbpfd.running.state.v1.layouts import recognise
from perfbpfd.running.state.v1.names import content_name, needs_a_later_release


def read_journal(store: Store, owner: str, content: str) -> OldJournal:
    handle = store.borrow(owner, names.StoredName(content, names.JOURNAL_ROLE))
    assert handle
    with handle:
        return OldJournal(handle)


def _with_maps(converted: Contents, content: str, description: MapsDescription) -> Contents:
    """The same contents, with the tables that say which maps the probe counts in."""
    maps: Tables = {names.PROBE_TABLE: {"current": content}, names.MAPS_TABLE: {content: description.dump()}}
    return Contents(converted.tallies, {**converted.tables, **maps})


def of_generated_probe(store: Store, spec: ProbeSpec, facts: Facts, contents: Collection[str]) -> Contents | None:
    old = recognise(spec, facts, contents)
    if old is None:
        return None
    # A bundled probe is recognised whatever it has become, and its metric may no longer be the same.
    [stored], [metric] = old.description.metrics, spec.metrics
    measure = measures()[metric.measure.kind]
    labels = [column.name for column in stored.slots.key.columns] if stored.slots else []
    if labels != [column.name for column in spec.labels] or len(stored.feeds) != measure.columns(metric.measure):
        return None
    converted = read_journal(store, spec.name, old.content).of_arena(old.content, measure.keeps_latest)
    return _with_maps(converted, old.content, MapsDescription(old.maps, spec.ring_pages, old.description))


def of_program(
    store: Store, spec: ProbeSpec, maps: Mapping[int, bpf.MapSpec], contents: Collection[str]
) -> Contents | None:
    if needs_a_later_release(spec) or (content := content_name(spec, maps)) not in contents:
        return None
    outputs = [placeholder for placeholder, each in maps.items() if each.type == bpf.MAP_PERF_EVENT_ARRAY]
    converted = read_journal(store, spec.name, content).of_program(content, outputs, cpus.possible(), spec.ring_pages)
    return _with_maps(converted, content, MapsDescription(maps, spec.ring_pages, None))
