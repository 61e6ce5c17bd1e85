"""Valid probes that mix every part of the language."""

import json

NUMBERS = (
    "pid", "tid", "uid", "gid", "cpu", "time", "arg0", "arg1.as(int)", "arg0 & 0xff", "arg0 >> 3", "arg0 + arg1",
    "task.real_parent.tgid", "task.in_execve", "arg0.as(iphdr).ihl", "errno(arg1)", "ntohs(arg0)", "ksym(arg0)",
)  # fmt: skip
STRINGS = ("comm", "str(arg0)", "task.real_parent.comm", "unit", "cgroup")
OTHERS = ("container_id", "function", "inet(arg0.as(in6_addr))")


def random_probe(rng, source, until):
    late = ("latency", "retval.as(int)", "retval.as(s64) + arg0") if rng.random() < 0.4 else ()
    measure = rng.choice(("count", "sum", "gauge", "histogram", "latency", "until"))
    if measure == "until":
        late = ("latency",)
    numbers = NUMBERS + late

    def comparison():
        if rng.random() < 0.3:
            return f'{rng.choice(STRINGS)} {rng.choice(("==", "!="))} "/x"'
        return f"{rng.choice(numbers)} {rng.choice(('==', '!=', '>', '<=', '&'))} {rng.randrange(9)}"

    def column():
        if rng.random() < 0.75:
            return rng.choice(numbers + STRINGS + OTHERS)
        value, rules = rng.choice(((numbers, {"0": "a", "1..9": "b", "77": "a"}), (STRINGS, {"t*": "a", "/": "b"})))
        return {"value": rng.choice(value), "map": rules, **rng.choice(({}, {"default": "c"}))}

    probe = dict([source.split(": ")])
    if measure == "until" and "ret" not in source:
        key = rng.choice(("arg0", ["tid", "arg0"], "comm"))
        probe["latency"] = {"key": key, "until": dict([until.split(": ")]), "restart": rng.choice(("keep", "replace"))}
    elif measure in ("latency", "until"):
        probe["latency"] = None
    elif measure != "count":
        probe[measure] = {"value": rng.choice(numbers)}
    if clauses := [" || ".join(comparison() for _ in range(rng.randint(1, 3))) for _ in range(rng.randrange(4))]:
        probe["filter"] = ", ".join(clauses)
    probe["labels"] = {f"l{n}": column() for n in range(rng.choice((0, 1, 2, 3, 8)))}
    probe["events"] = {f"e{n}": column() for n in range(rng.choice((0, 0, 1, 4)))}
    return {**probe, "max_series": 8, "ring_pages": 8}


def random_probes(rng, count, sources, until):
    """The text under `probes`."""
    return "\n".join(f"r{n}: {json.dumps(random_probe(rng, rng.choice(sources), until))}" for n in range(count))
