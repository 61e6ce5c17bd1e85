"""What a reload does to each probe, worked out without a kernel."""

import json
from dataclasses import replace

import pytest

from perfbpfd.probes.config.load import load_text
from perfbpfd.running.engine.diff import Action, diff

PROBE = {"kprobe": "f", "filter": "pid == 1", "labels": ["comm"], "latency": {"buckets": ["1ms"]}, "events": ["pid"]}


def probes(include=(), **by_name):
    return load_text(json.dumps({"include": list(include), "probes": by_name})).probes


def actions(old, new):
    return [(step.action, step.spec.name) for step in diff(old, new)]


@pytest.mark.parametrize(
    ("change", "action"),
    [
        ({}, Action.KEEP),
        ({"filter": "pid==1"}, Action.KEEP),
        ({"filter": "pid == 2"}, Action.RETUNE),
        ({"help": "x", "expire": "1h", "max_rate": 5, "required": True, "hot": True}, Action.RETUNE),
        ({"latency": {"buckets": ["1ms"], "timeout": "1s"}}, Action.RETUNE),
        ({"max_series": 7}, Action.REHOOK),
        ({"ring_pages": 1}, Action.REHOOK),
        ({"latency": {"buckets": ["1ms"], "max_pending": 7}}, Action.REHOOK),
        ({"kprobe": "g"}, Action.REPLACE),
        ({"kprobe": {"any": ["f"]}}, Action.REPLACE),
        ({"filter": "pid != 1"}, Action.REPLACE),
        ({"labels": {"name": "comm"}}, Action.REPLACE),
        ({"labels": {"comm": "task.comm"}}, Action.REPLACE),
        ({"latency": {"buckets": ["2ms"]}}, Action.REPLACE),
        ({"latency": {"buckets": ["1ms"], "until": {"kprobe": "g"}}}, Action.REPLACE),
        ({"events": ["tid"]}, Action.REPLACE),
    ],
)
def test_each_kind_of_change(change, action):
    assert actions(probes(p=PROBE), probes(p=PROBE | change)) == [(action, "p")]


def test_steps_follow_the_new_order_and_removals_come_last():
    steps = actions(probes(a=PROBE, b=PROBE, c=PROBE), probes(d=PROBE, c=PROBE, a=PROBE))
    assert steps == [(Action.ADD, "d"), (Action.KEEP, "c"), (Action.KEEP, "a"), (Action.REMOVE, "b")]


def test_a_bundled_probe_keeps_its_totals_when_a_release_changes_its_hook():
    [old] = probes(include=["forks"])
    [other] = probes(forks={"kprobe": "kernel_clone", "filter": "uid == 0", "labels": ["unit"]})
    assert actions([old], [replace(old, body=other.body)]) == [(Action.REHOOK, "forks")]


@pytest.mark.parametrize("override", [{"kprobe": "kernel_clone"}, {"filter": "uid == 0"}, {"labels": {"unit": "comm"}}])
def test_but_not_when_the_user_does(override):
    assert actions(probes(include=["forks"]), probes(["forks"], forks=override)) == [(Action.REPLACE, "forks")]


def test_a_bundled_probe_that_is_copied_into_the_file_is_the_same_probe():
    copied = probes(forks={"rawtracepoint": "task_newtask", "labels": ["unit"]})
    assert actions(probes(include=["forks"]), copied) == [(Action.RETUNE, "forks")]
