"""What a hit costs, in guest instructions above an empty program."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import TOOLS, Row

UNIT = "instructions"


def measure(folder: Path) -> Iterator[Row]:
    tools.in_guest("hits_in_guest", workload.build("syscalls", folder), "--icount")
    costs = json.loads((folder / "hits.json").read_text())

    def above_floor(case: str, when: str = "settled") -> dict[str, float]:
        return {tool: round(costs[tool][case][when] - costs["empty"][case][when]) for tool in TOOLS}

    plain, timed = above_floor("plain"), above_floor("timed")
    predicate = {tool: cost - plain[tool] for tool, cost in above_floor("filtered").items()}
    yield Row("a hit, no labels", UNIT, plain, "16", 16)
    yield Row("a hit, by pid", UNIT, above_floor("by_pid"), "55", 55)
    yield Row("a hit, by comm", UNIT, above_floor("by_comm"), "70", 70)
    yield Row("a hit, among 1,000 keys", UNIT, above_floor("by_key"))
    first = above_floor("by_key", "first")
    yield Row("the first hit of a new key", UNIT, first, "below bpftrace's", first["bpftrace"] - 1)
    yield Row("a timed call into a histogram", UNIT, timed, "half of bpftrace's", timed["bpftrace"] / 2)
    yield Row("what a three-term filter adds", UNIT, predicate, "bpftrace's", predicate["bpftrace"])
    floor = costs["empty"]["by_comm"]["settled"]
    shared, apart = (round(costs["three_measures"][form]["settled"] - floor) for form in ("one_probe", "three_probes"))
    yield Row("three probes on one hook", UNIT, {"perfbpfd": apart})
    yield Row("the same three measures in one probe", UNIT, {"perfbpfd": shared}, "less than three probes", apart - 1)
