"""A bug in reading one probe must not take the scrape with it."""

from types import SimpleNamespace

from perfbpfd.config.load import load_text
from perfbpfd.engine.probe import Probe
from perfbpfd.export.exposition import Exposition
from perfbpfd.export.snapshot import Snapshot
from tests.support.metrics import Metrics


def test_a_probe_that_cannot_be_read_fails_alone():
    host = SimpleNamespace(handover=SimpleNamespace(has_inherited=lambda name: False))
    broken, other = (Probe(spec, host) for spec in load_text("probes: {a: {kprobe: f}, b: {kprobe: g}}").probes)
    broken.recorder = SimpleNamespace(reading=lambda: 1 / 0)
    body, _ = Exposition().render(Snapshot(0, True, (broken.status(), other.status()), ()), "")
    metrics = Metrics(body.decode())
    assert metrics.state("a") == ("failed", "internal")
    assert metrics.by("probe_hits_total", "probe") == {"b": 0}
