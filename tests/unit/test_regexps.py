"""The regular expressions of ebpf_exporter's files, against Go's own."""

import json
import random
import time

import pytest

from perfbpfd.base.errors import Problem
from perfbpfd.probes.ebpf_exporter import patterns
from tests.support.workloads import build, run

SPECIAL = r"""
    \d \D \w \W \s \S \b \B \A \z \. \n \x61 \x{e9} \141 \12 \Qa.\E (?i) (?m) (?s) (?U) (?-i) a{,2} a{01}
    [ab] [^a] [a-c] []a] [^]] [a-] [\w-] [^\W1] [[:upper:]b] [^[:alpha:]] [[a] [\n\]] [\S] [\x61-\x63]
"""
ATOMS = ["", *"aaabbcA-.^$é", *SPECIAL.split()]
COUNTS = ["*", "+", "?", "*?", "+?", "??", "{2}", "{0}", "{1,}", "{0,}", "{2,}?", "{0,2}", "{1,3}?"]
NOISE = [*"()[]{}|*+?\\^-:,12ab", "(?", "(?:", "(?P<n>", "(?=", "[:digit:]", r"\Q", r"\E", r"\x", r"\Z", "{2,1}"]


def expression(rng, depth):
    kind = rng.randrange(6) if depth else 0
    if kind == 0:
        return rng.choice(ATOMS)
    first, second = expression(rng, depth - 1), expression(rng, depth - 1)
    if kind < 3:
        return first + second
    if kind == 3:
        return f"(?:{first}|{second})"
    return rng.choice(["(?:%s)", "(?:%s)", "(%s)", "(?i:%s)"]) % first + rng.choice(["", *COUNTS])


def our_answer(pattern, text):
    try:
        return patterns.compiled(pattern).search(text)
    except Problem:
        return False


def test_random_expressions_give_what_go_gives():
    rng = random.Random(23)
    sound = [expression(rng, rng.randint(1, 5)) for _ in range(2500)] + [r"(?:\D*?)+[\w-]"] * 20
    noise = ["".join(rng.choices(NOISE, k=rng.randint(1, 6))) for _ in range(2500)]
    pairs = [
        (pattern, "".join(rng.choices("aaabbcAB1-. \n\v]éÉ", k=rng.randrange(9))))
        for pattern in sound + noise
        for _ in range(4)
        if our_answer(pattern, "") is False or patterns.compiled(pattern).groups < 2
    ]
    expected = json.loads(run(build("regexps"), input=json.dumps(pairs)))
    answers = [(pair, our_answer(*pair), of_go) for pair, of_go in zip(pairs, expected, strict=True)]
    assert [(pair, ours, of_go) for pair, ours, of_go in answers if ours != of_go] == []
    assert min(expected.count(False), expected.count(None), sum(map(bool, expected))) > 1000


@pytest.mark.parametrize("pattern", [r"^(\w+\s?)+$", r"(?:a|aa)*b", r"(?:a*)*(?:a*)*b", r"a*a*a*a*a*a*b", r"(.*a){9}b"])
def test_no_text_makes_a_search_slow(pattern):
    before = time.process_time()
    assert patterns.compiled(pattern).search("a" * 4095 + "!") is None
    assert time.process_time() - before < 1


@pytest.mark.parametrize("pattern", ["(?:a{1000}){1000}", "a{1000}" * 1000, "(?:){99999999999}", "(" * 999 + ")" * 999])
def test_a_huge_expression_is_refused(pattern):
    with pytest.raises(Problem, match="cannot use the regexp"):
        patterns.compiled(pattern)
