"""The kernel's verdicts against a plain evaluator, and random probes against the verifier."""

import operator
import random

from tests.support.random_probes import random_probes
from tests.support.workloads import run

OPERATORS = {"==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<": operator.lt}
OPERATORS |= {"<=": operator.le, "&": operator.and_}
NUMBERS = (0, 1, 2, 3, 127, 128, 255, 256, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1)
NAMES = ("a", "ab", "abc", "nginx", "fifteen-letters")


def extended(number, bits):
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


LEFT_SIDES = {
    "arg{}": lambda n: n,
    "arg{}.as(s64)": lambda n: extended(n, 64),
    "arg{}.as(int)": lambda n: extended(n, 32),
    "arg{}.as(u8)": lambda n: n % 256,
    "arg{} >> 7 & 3": lambda n: n >> 7 & 3,
    "arg{} + 1": lambda n: (n + 1) % 2**64,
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
    daemon = start(random_probes(random.Random(5), 50, sources, f"uprobe: {target}:narrow"))
    run(target, "count", 9, "narrow", 1, "bytes", "41" * 40)
    metrics = daemon.scrape()
    assert metrics.value("probe_up") == 50, daemon.log
    assert set(metrics.by("probe_hits_total", "probe").values()) == {10}
