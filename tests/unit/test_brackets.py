"""An expression that C would group otherwise is refused, with both ways to bracket it."""

import ast
import random

import pytest

from perfbpfd.base.errors import ConfigError, Problem
from perfbpfd.outputs.cli.targets import config_of
from perfbpfd.probes.config.expressions import parse_expression, parse_filter
from perfbpfd.probes.config.load import load_text
from perfbpfd.running.state.identity import identity

UNCLEAR = "arg0 << 8 | arg1 << 4"
BOTH_WAYS = ("write ((arg0 << 8) | arg1) << 4", "write (arg0 << 8) | (arg1 << 4)")


def tree_in_python(text):
    """Python ranks these operators as C does."""
    return ast.dump(ast.parse(text))


def test_a_chain_of_operators_is_read_as_in_c_or_refused_with_both_bracketings():
    rng, refused = random.Random(23), 0
    for _ in range(400):
        text = from_the_left = "arg0"
        for number in range(1, rng.randint(2, 6)):
            step = f" {rng.choice(('+', '-', '&', '|', '^', '<<', '>>'))} arg{number}{rng.choice(('', '', ' * 3'))}"
            text, from_the_left = text + step, f"({from_the_left}{step})"
        if tree_in_python(text) == tree_in_python(from_the_left):
            assert tree_in_python(str(parse_expression(text))) == tree_in_python(text)
            continue
        refused += 1
        with pytest.raises(Problem, match="needs brackets") as raised:
            parse_expression(text)
        ways = [hint.partition("write ")[2] for hint in raised.value.hints]
        assert list(map(tree_in_python, ways)) == [tree_in_python(from_the_left), tree_in_python(text)]
        assert [str(parse_expression(way)) for way in ways] == [f"({way})" for way in ways]
    assert 100 < refused < 300


@pytest.mark.parametrize(
    "options",
    [
        "sum: E",
        "histogram: {value: E}",
        "labels: {a: E}",
        "labels: {a: {value: errno(E), map: {1: one}}}",
        "events: {a: 1 if E > 3 else 2}",
        "filter: E == 1",
        "filter: pid == 1 || arg2 < E",
        "latency: {key: [E], until: {kprobe: g}}",
        "latency: {until: {kprobe: g, when: E > 1}}",
        "latency: {exemplar: {a: exit(E)}}",
        "metrics: {a: {gauge: 2 * (E)}}",
    ],
)
def test_it_is_refused_wherever_it_stands(options):
    with pytest.raises(ConfigError) as raised:
        load_text(f"probes:\n  p: {{kprobe: f, {options.replace('E', UNCLEAR)}}}")
    assert all(way in str(raised.value) for way in (*BOTH_WAYS, "<text>:2"))


def test_it_is_refused_on_the_command_line():
    with pytest.raises(ConfigError) as raised:
        config_of(["f"], None, [UNCLEAR], None, {})
    assert all(way in str(raised.value) for way in BOTH_WAYS)


@pytest.mark.parametrize("text", ["arg0 & 1 << 3", "arg0 | arg1 & 4", "arg0 == arg1^arg2+1"])
def test_a_test_for_bits_and_a_right_side_without_spaces_are_refused_too(text):
    with pytest.raises(Problem, match="needs brackets"):
        parse_filter(text)


def test_brackets_from_the_left_keep_the_identity_that_0_1_0_gave_without_them():
    probe = "{kprobe: f, sum: ((arg0 << 8) | arg1) << 4, filter: (arg0 | arg1) & 4}"
    [spec] = load_text(f"probes: {{p: {probe}}}").probes
    assert identity(spec).meaning == "128c7ce076097a410e55c534"
