"""Operators, conditionals and comparisons of two values in the kernel, against a plain evaluator."""

import json
import random
from collections import Counter

from perfbpfd.base.errors import Problem
from perfbpfd.probes.config.expressions import parse_filter
from tests.support.random_arithmetic import NUMBERS, comparison, random_expression
from tests.support.workloads import run


def random_calls(rng, count):
    return [[rng.choice(NUMBERS) for _ in range(6)] for _ in range(count)]


def is_within_limits(text):
    try:
        return bool(parse_filter(text))
    except Problem as problem:
        assert "at most 32 parts" in problem.message
        return False


def test_random_expressions_have_the_values_of_a_plain_evaluator(start, target):
    rng = random.Random(12)
    candidates = (random_expression(rng, rng.choice((1, 2, 2, 3))) for _ in range(400))
    expressions = [each for each in candidates if is_within_limits(f"{each.text} == 0")][:300]
    groups = [expressions[first : first + 15] for first in range(0, len(expressions), 15)]
    fields = [{f"e{n}": each.text for n, each in enumerate(group)} for group in groups]
    daemon = start(
        "\n".join(f'p{n}: {{uprobe: "TARGET:call", events: {json.dumps(each)}}}' for n, each in enumerate(fields))
    )
    calls = random_calls(rng, 100)
    run(target, *(word for call in calls for word in ("six", *call)))
    assert "error" not in daemon.log
    seen = Counter()
    for number, group in enumerate(groups):
        for call, event in zip(calls, daemon.events(f"p{number}", len(calls)), strict=True):
            for n, expression in enumerate(group):
                value = expression.value(call)
                assert event[f"e{n}"] == value, (expression.text, call)
                seen["none" if value is None else "negative" if value < 0 else "other"] += 1
    assert len(expressions) == 300 and min(seen.values()) > 1000


def test_random_comparisons_give_the_books_of_a_plain_evaluator(start, target):
    rng = random.Random(13)
    tests = [each for each in (comparison(rng, rng.choice((0, 1, 2))) for _ in range(60)) if is_within_limits(each[0])]
    daemon = start("\n".join(f'p{n}: {{uprobe: "TARGET:call", filter: "{text}"}}' for n, (text, _) in enumerate(tests)))
    calls = random_calls(rng, 100)
    run(target, *(word for call in calls for word in ("six", *call)))
    metrics, books = daemon.scrape(), {True: "recorded", False: "filtered", None: "no_result"}
    for number, (text, verdict) in enumerate(tests):
        assert metrics.books(f"p{number}") == {"hits": 100, **Counter(books[verdict(call)] for call in calls)}, text


def test_division_by_zero_is_a_lost_hit_or_an_empty_label(start, target):
    daemon = start("""
        summed: {uprobe: "TARGET:call", sum: 100 / arg0}
        labelled: {uprobe: "TARGET:call", labels: {share: 100 / arg0, guarded: 100 / arg0 if arg0 != 0 else -1}}
        unread: {uprobe: "TARGET:call", sum: "arg1.as(u8 *)[0] if arg0 == 7 else 1"}
    """)
    run(target, "one", 0, "one", 7, "one", 0)
    metrics = daemon.scrape()
    assert (metrics.value("summed_total"), metrics.books("summed")) == (14, {"hits": 3, "recorded": 1, "no_result": 2})
    assert metrics.by("labelled_total", "share", "guarded") == {("", "-1"): 2, ("14", "14"): 1}
    assert metrics.books("unread") == {"hits": 3, "recorded": 2, "read_fault": 1}
