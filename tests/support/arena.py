"""A look into the arena of an Engine's only probe, through the kernel and not through its readers."""

import json
import os

from perfbpfd.compiling.compiler.description import MapId
from perfbpfd.compiling.compiler.plan import plan
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from tests.support.daemon import sh

_plans = {}


def own_maps():
    """What bpftool says of each map that this process holds."""
    infos = sh(f"cat /proc/{os.getpid()}/fdinfo/* 2>/dev/null | grep ^map_id")
    held = {int(line.split()[1]) for line in infos.splitlines()}
    return [each for each in json.loads(sh("bpftool -j map")) if each["id"] in held]


def slots_of(engine):
    """The description of the first metric's slots, and the arena's words."""
    [view] = engine.views()
    made = _plans[view.spec] = _plans.get(view.spec) or plan(view.spec, Facts())
    [arena] = (each["id"] for each in own_maps() if each["name"] == "pb_arena")
    with bpf.by_id("map", arena) as handle:
        content = bpf.Map(made.maps[MapId.ARENA], handle, cpus=1).lookup(bytes(4))
    return made.arena.metrics[0].slots, memoryview(content).cast("Q")


def slot_states(engine):
    description, words = slots_of(engine)
    return words[description.slots.words()].tolist()
