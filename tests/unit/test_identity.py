"""Identities are stored, so they must come out the same in every release."""

import json
import subprocess
import sys

from perfbpfd.probes.config.load import load_text
from perfbpfd.reading.readers.shapes import generated_shapes
from perfbpfd.running.state.identity import Identity, identity
from perfbpfd.running.state.reshaped import with_former_metrics
from tests.support.releases import LATEST, release

EVERY_PART = """
probes:
  p:
    kprobe: {any: [f, g]}
    filter: args.a.b[1].as(u8) & 3 == 1 || comm ~ "x*", retval > 0
    labels: {n: {value: errno(arg0 + 1), map: {1..2: low, EIO: io}, default: other, size: 9}}
    events: [pid]
    latency:
      buckets: [1ms, 0.5]
      key: [arg0]
      restart: keep
      until: {kretprobe: h, filter: uid == 0, labels: [cpu]}
"""


def test_a_probe_with_every_part():
    assert identity(load_text(EVERY_PART).probes[0]) == Identity("b2bb59e2301887d3dfa07be4", None)


def test_a_bundled_probe_with_an_override():
    [spec] = load_text("include: [forks]\nprobes: {forks: {filter: uid == 0, help: other}}").probes
    assert identity(spec).bundled == "24862f5126bd2845e73a67f1"


def test_outermost_is_part_of_the_meaning_only_where_it_is_on():
    options = ("", "outermost: false", "outermost: true", "outermost: {per: arg0}")
    plain, off, on, per = (identity(load_text(f"probes: {{p: {{kprobe: f, {it}}}}}").probes[0]) for it in options)
    assert plain == off
    assert len({plain, on, per}) == 3


def test_a_program(tmp_path):
    (tmp_path / "own.c").write_text("int f() {}")
    text = "probes: {p: {program: {file: own.c, attach: {f: {kprobe: g}}, metrics: {m: {type: histogram, slots: 2}}}}}"
    assert identity(load_text(text, str(tmp_path / "probes.yaml")).probes[0]) == Identity(
        "56efa923a495c79a7d4dff49", None
    )


def test_each_probe_that_0_1_0_bundled_goes_on_with_its_totals():
    script = """if True:
        import json
        from perfbpfd.catalog import bundled
        from perfbpfd.config.load import load_text
        from perfbpfd.readers.shapes import generated_shapes
        from perfbpfd.state.identity import identity
        specs = load_text(json.dumps({"include": list(bundled())})).probes
        print(json.dumps({s.name: [vars(identity(s)), [m.stored() for m in generated_shapes(s)]] for s in specs}))
    """
    stored = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=release(LATEST)))
    assert len(stored) == 36
    specs = {spec.name: spec for spec in load_text(json.dumps({"include": list(stored)})).probes}
    heirs = {(shape.name, shape.labels) for spec in specs.values() for shape in generated_shapes(spec)}
    for name, (old_identity, old_shapes) in stored.items():
        spec = with_former_metrics(specs[name]) or specs[name]
        assert identity(spec).continues(Identity(**old_identity)), name
        assert [shape.stored() for shape in generated_shapes(spec)] == old_shapes
        assert heirs >= {(metric, tuple(labels)) for metric, labels, _ in old_shapes}
