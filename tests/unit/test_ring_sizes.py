"""The size of the rings for events, with each size of page that arm64 has."""

import mmap

import pytest

from perfbpfd.probes.config.load import load_text

PROBES = """
include: [fault_signals, oom_kills]
probes:
  exported: {ebpf_exporter: own.yaml}
  given: {kprobe: f, events: [pid], ring_pages: 64}
"""


@pytest.mark.parametrize("page_kib", [4, 16, 64])
def test_a_default_is_in_bytes_and_ring_pages_is_in_pages(page_kib, monkeypatch, tmp_path):
    monkeypatch.setattr(mmap, "PAGESIZE", page_kib << 10)
    (tmp_path / "own.yaml").write_text("metrics: {counters: [{name: hits_total, help: Hits}]}")
    (tmp_path / "own.bpf.o").touch()
    probes = load_text(PROBES, str(tmp_path / "perfbpfd.yaml")).probes
    ring_kib = {spec.name: spec.pages_per_ring * page_kib for spec in probes}
    assert ring_kib == {"fault_signals": 256, "oom_kills": 256, "exported": 1024, "given": 64 * page_kib}
