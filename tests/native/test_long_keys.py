"""A string in the key of `until` pairs by all of its bytes, or its start is booked."""

import json
import random

from tests.support.workloads import run


def timed(start_key, end_key):
    """A probe from `text` to `vector`, with the string that each of the two saw as a label."""
    until = {"uprobe": "TARGET:vector", "key": end_key, "labels": {"ended": "str(arg0.as(u64 *)[1])"}}
    latency = {"key": start_key, "until": until}
    return {"uprobe": "TARGET:text", "labels": {"began": "str(arg0)"}, "latency": latency, "max_series": 5000}


def test_a_start_is_closed_only_by_the_same_string(engine, configure, scrape, target):
    rng = random.Random(23)
    lengths = [*range(60, 67), *range(124, 129), *range(187, 192), *range(250, 256)]
    # Each differs from another in just one byte, or in its length.
    keys = {"x" * length for length in (0, 1, *lengths)}
    keys |= {"x" * (length - 1) + "y" for length in lengths}
    keys |= {"x" * place + "y" + "x" * (254 - place) for place in range(255)}
    too_long = ["x" * length for length in (256, 257, 314, 315, 316, 2000)]
    ended = rng.sample(sorted(keys), len(keys) - 10)
    end = "arg0.as(u64 *)[1]"
    probes = {
        "plain": timed("str(arg0)", f"str({end})"),
        "counted": timed("str(arg0, 300)", f"str({end})"),
        "chosen": timed("str(arg0) if pid > 0 else comm", f"comm if pid == 0 else str({end})"),
        "widest": timed(["str(arg0)"] * 4, [f"str({end})"] * 4),
    }
    engine.apply(configure(json.dumps(probes)))
    run(target, *(word for key in (*keys, *too_long) for word in ("text", key)))
    run(target, *(word for key in (*too_long, "x" * 100 + "z", *ended) for word in ("vector", "name", key)))
    metrics = scrape()
    for name in probes:
        assert metrics.by(f"{name}_seconds_count", "began", "ended") == {(key, key): 1 for key in ended}, name
        books = {"hits": len(keys) + len(too_long), "recorded": len(ended), "long_key": len(too_long), "pending": 10}
        assert metrics.books(name) == books
        assert metrics.value("probe_unmatched_ends_total", probe=name) == len(too_long) + 1
