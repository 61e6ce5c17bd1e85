"""The kernel's verdicts against a plain evaluator, and random probes against it and the verifier."""

import operator
import random

from tests.support.random_probes import BUCKETS, Call, random_probe, random_probes, signed, text_of
from tests.support.workloads import run

OPERATORS = {"==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<": operator.lt}
OPERATORS |= {"<=": operator.le, "&": operator.and_}
NUMBERS = (0, 1, 2, 3, 127, 128, 255, 256, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1)
NAMES = ("a", "ab", "abc", "nginx", "fifteen-letters")


LEFT_SIDES = {
    "arg{}.as(u64)": lambda n: n,
    "arg{}.as(s64)": lambda n: signed(n, 64),
    "arg{}.as(int)": lambda n: signed(n, 32),
    "arg{}.as(u8)": lambda n: n % 256,
    "arg{} >> 7 & 3": lambda n: n >> 7 & 3,
    "arg{}.as(u64) + 1": lambda n: (n + 1) % 2**64,
}


def comparison(rng):
    """Its text, and its verdict on a call's arguments and name."""
    if rng.random() < 0.15:
        name, sign = rng.choice(NAMES), rng.choice(("==", "!=", "~"))
        if sign == "~":
            return f'comm ~ "{name}*"', lambda _, comm: comm.startswith(name)
        return f'comm {sign} "{name}"', lambda _, comm: OPERATORS[sign](comm, name)
    text, left = rng.choice(list(LEFT_SIDES.items()))
    position, sign, space = rng.randrange(1, 6), rng.choice(list(OPERATORS)), rng.choice(("", " "))
    right = left(rng.choice(NUMBERS))
    written = hex(right) if rng.random() < 0.3 else right
    return f"{text.format(position)}{space}{sign}{space}{written}", lambda n, _: OPERATORS[sign](
        left(n[position]), right
    )


def test_random_filters_agree_with_a_plain_evaluator(start, target):
    rng = random.Random(2024)
    filters = [
        [[comparison(rng) for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(1, 3))] for _ in range(60)
    ]
    texts = [", ".join(" || ".join(text for text, _ in clause) for clause in clauses) for clauses in filters]
    daemon = start(
        "\n".join(f"f{n}: {{uprobe: TARGET:call, labels: [arg0], filter: '{text}'}}" for n, text in enumerate(texts))
    )
    calls = [((n, *rng.choices(NUMBERS, k=5)), rng.choice(NAMES)) for n in range(300)]
    run(target, *(step for numbers, comm in calls for step in ("name", comm, "six", *numbers)))
    metrics = daemon.scrape()
    for n, clauses in enumerate(filters):
        passing = [call[0][0] for call in calls if all(any(holds(*call) for _, holds in clause) for clause in clauses)]
        assert metrics.by(f"f{n}_total", "arg0") == dict.fromkeys(map(str, passing), 1), texts[n]
        assert metrics.value("probe_filtered_total", probe=f"f{n}") == len(calls) - len(passing)
    assert 0.2 < metrics.value("probe_recorded_total") / metrics.value("probe_hits_total") < 0.8


def test_full_tables_work_to_their_last_entry(start, target):
    daemon = start(f"""
        all_of: {{uprobe: TARGET:call, filter: "{", ".join(f"arg0 != {n}" for n in range(64))}"}}
        any_of: {{uprobe: TARGET:call, filter: "{" || ".join(f"arg0 + {n} == 70" for n in range(62))}"}}
        reads: {{uprobe: TARGET:call, filter: "{" || ".join(f"arg0.as(u8 *)[{n}] == 1" for n in range(62))}"}}
        words: {{uprobe: TARGET:call, filter: "{", ".join(f"unit != u{n}.service" for n in range(64))}"}}
    """)
    run(target, "count", 100)
    metrics = daemon.scrape()
    assert metrics.books("all_of") == {"hits": 100, "recorded": 36, "filtered": 64}
    assert metrics.books("any_of") == {"hits": 100, "recorded": 62, "filtered": 38}
    assert metrics.books("reads") == {"hits": 100, "read_fault": 100}
    assert metrics.books("words") == {"hits": 100, "recorded": 100}


def test_random_probes_pass_the_verifier_and_balance(start, target):
    sources = [f"uprobe: {target}:call", f"uretprobe: {target}:call"]
    daemon = start(random_probes(random.Random(5), 20, sources, f"uprobe: {target}:finish"))
    run(target, "count", 9, "finish", 0, 0, "bytes", "41" * 40)
    metrics = daemon.scrape()
    assert metrics.value("probe_up") == 20, daemon.log
    assert set(metrics.by("probe_hits_total", "probe").values()) == {10}


def make_calls(rng, daemon, target):
    """Run the workload, and return its calls. The probe `addresses` tells where it put its strings."""
    steps, planned = ["pid"], []
    for _ in range(40):
        comm, is_finished = rng.choice(("target", "/x", "other")), rng.random() < 0.6
        if rng.random() < 0.4:
            memory, arg1 = rng.choice((b"two words", b"/x", b"E")), 0
            steps += ["name", comm, "bytes", memory.hex()]
            planned.append((comm, None, arg1, memory.ljust(16, b"\0"), is_finished))
        else:
            arg0, arg1 = rng.choice(NUMBERS), rng.choice((0, 2, 5, 77, 2**31, 2**40, 2**63, 2**64 - 2))
            steps += ["name", comm, "six", arg0, arg1, 0, 0, 0, 0]
            planned.append((comm, arg0, arg1, None, is_finished))
        if is_finished:
            steps += ["finish", arg1, 0]
    pid = int(run(target, *steps))
    addresses = [event["arg0"] for event in daemon.events("addresses", len(planned))]
    return [
        Call(pid, comm, address if arg0 is None else arg0, *rest)
        for (comm, arg0, *rest), address in zip(planned, addresses, strict=True)
    ]


def expected_samples(probe, outcome):
    """For each suffix of the metric's name, and each bucket, the value of each set of labels."""

    def each(summary):
        return {labels: summary(values) for labels, values in outcome.values.items()}

    if probe.measure == "histogram":
        samples = {("_count", None): each(len), ("_sum", None): each(sum)}
        for bound in BUCKETS:
            samples["_bucket", bound] = each(lambda values, bound=bound: sum(value <= bound for value in values))
        return samples
    suffix, summary = {
        "count": ("_total", len),
        "sum": ("_total", sum),
        "gauge": ("", lambda values: signed(values[-1], 64)),
    }.get(probe.measure, ("_seconds_count", len))
    return {(suffix, None): each(summary)}


def test_random_probes_record_what_a_plain_evaluator_says(start, target):
    rng = random.Random(7)
    sources = [f"uprobe: {target}:call", f"uprobe: {target}:call", f"uretprobe: {target}:call"]
    probes = [random_probe(rng, rng.choice(sources), f"uprobe: {target}:finish", predictable=True) for _ in range(40)]
    daemon = start(text_of(probes) + "\naddresses: {uprobe: TARGET:call, events: [arg0]}")
    calls = make_calls(rng, daemon, target)
    metrics = daemon.scrape()
    for n, probe in enumerate(probes):
        outcome = probe.outcome(calls)
        assert metrics.books(f"r{n}") == dict(outcome.books), probe.options
        events = daemon.events(f"r{n}", len(outcome.events))
        assert [{name: event[name] for name in probe.events} for event in events] == outcome.events, probe.options
        for (suffix, bound), expected in expected_samples(probe, outcome).items():
            found = {
                tuple(labels[name] for name in probe.labels): value
                for labels, value in metrics.select(f"r{n}{suffix}")
                if bound is None or float(labels["le"]) == bound
            }
            # A series without labels is there from the start.
            if not outcome.values and found == {(): 0}:
                continue
            assert found == expected, probe.options
    assert 0.2 < metrics.value("probe_recorded_total") / metrics.value("probe_hits_total") < 0.8


def test_strings_of_any_length_match_to_their_last_byte(start, target):
    lengths = (1, 62, 63, 64, 125, 126, 127, 999)
    words = {length: "".join(chr(ord("a") + n % 23) for n in range(length)) for length in (*lengths, 1001)}
    filters = {f"is{length}": f"str(arg0) == {words[length]}" for length in lengths}
    filters |= {f"from{length}": f"str(arg0) ~ {words[length]}*" for length in lengths}
    filters["either"] = f"str(arg0) == {words[999]} || str(arg0) == {words[64]}"
    filters["neither"] = f"str(arg0) != {words[999]}, str(arg0) != {words[63]}"
    daemon = start("\n".join(f"{name}: {{uprobe: TARGET:text, filter: '{text}'}}" for name, text in filters.items()))
    texts = [*words.values(), *(word[:-1] + "!" for word in words.values())]
    run(target, *(step for text in texts for step in ("text", text)))
    expected = {f"is{length}": 1 for length in lengths}
    expected |= {f"from{length}": sum(text.startswith(words[length]) for text in texts) for length in lengths}
    expected |= {"either": 2, "neither": len(texts) - 2}
    metrics = daemon.scrape()
    assert metrics.by("probe_recorded_total", "probe") == expected
    assert metrics.value("probe_lost_total") == 0


def test_a_register_has_no_sign_unless_a_cast_or_a_test_against_zero_gives_it_one(start, target):
    daemon = start("""
        signed: {uprobe: TARGET:call, filter: arg0.as(long) > -2}
        not_negative: {uprobe: TARGET:call, filter: arg0 >= 0}
        unsigned: {uprobe: TARGET:call, filter: arg0 > 2}
    """)
    run(target, "one", -3, "one", -2, "one", -1, "one", 0, "one", 3)
    assert daemon.scrape().by("probe_recorded_total", "probe") == {"signed": 3, "not_negative": 2, "unsigned": 4}
