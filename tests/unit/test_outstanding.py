"""What a configuration may say of `outstanding`, `split` and `from`, and the ages that a profile takes."""

import random
from fractions import Fraction

import pytest

from perfbpfd.base import quantities
from perfbpfd.base.errors import ConfigError
from perfbpfd.probes.config.load import load_text
from perfbpfd.reading.readers.shapes import generated_shapes
from perfbpfd.running.state.identity import identity


def spec_of(options):
    return load_text(f"probes: {{p: {{{options}}}}}").probes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("kprobe: f, outstanding: {key: arg0}", "until"),
        ("kprobe: f, outstanding: {until: {kprobe: g, labels: [comm]}}", "no labels or events"),
        ("kprobe: f, outstanding: {until: {kprobe: g, when: latency > 1}}", "has no latency"),
        ("kprobe: f, outstanding: {key: [pid, arg0], until: {kprobe: g, key: arg0}}", "numbers of parts"),
        ("kprobe: f, outstanding: {key: [pid, arg0], replaces: arg1, until: {kprobe: g}}", "numbers of parts"),
        ("kprobe: f, outstanding: {until: {kprobe: g}, timeout: 1s}", "timeout"),
        ("kprobe: f, metrics: {a: {outstanding: {until: {kprobe: g}}}, b: {latency: {restart: keep}}}", "not go with"),
        ("kprobe: f, outstanding: {key: retval, until: {tracepoint: 'a:b'}}", "cannot supply retval"),
        ("kprobe: f, latency: {split: true, key: arg0, until: {kprobe: g}}", "another thread"),
        ("kprobe: f, latency: {split: true, key: tid, until: {kprobe: g, key: arg0}}", "another thread"),
        ("kprobe: f, latency: {split: true, value: arg0}", "`value` is another"),
        ("kprobe: f, labels: {state: arg0}, latency: {split: true}", 'adds the label "state"'),
        ("kprobe: f, latency: {from: return}", "from needs `until`"),
        ("tracepoint: 'a:b', latency: {from: return, until: {kprobe: g}}", "no return to start from"),
        ("syscall: read, filter: retval > 0, latency: {until: {tracepoint: 'a:b'}}", "from: return"),
        ("syscall: accept, latency: {key: retval, until: {syscall: close, key: arg0}}", "from: return"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(options)


@pytest.mark.parametrize(
    ("measure", "names"),
    [
        ("outstanding: {until: {kprobe: g}}", ["outstanding"]),
        ("outstanding: {value: arg0, unit: bytes, until: {kprobe: g}}", ["outstanding", "outstanding_bytes"]),
        ("outstanding: {value: arg0, until: {kprobe: g}}", ["outstanding", "outstanding_value"]),
        ("latency: {split: true, key: [tid, arg0], until: {kprobe: g}}", ["seconds", "spent_seconds_total"]),
        ("metrics: {a: {latency: {split: true}}}", ["a_seconds", "a_spent_seconds_total"]),
    ],
)
def test_the_names_of_the_metrics(measure, names):
    shapes = generated_shapes(spec_of(f"kprobe: f, {measure}"))
    assert [shape.name.removeprefix("perfbpfd_p_") for shape in shapes if not shape.is_hidden] == names


def test_only_what_changes_the_meaning_starts_from_0():
    def meaning(options):
        return identity(spec_of(f"kprobe: f, {options}")).meaning

    first = meaning("outstanding: {key: arg0, until: {kprobe: g}}")
    assert meaning("outstanding: {key: arg0, until: {kprobe: g}, max_pending: 5}") == first
    assert meaning("outstanding: {key: arg0, until: {kprobe: h}}") != first
    assert meaning("outstanding: {key: arg0, until: {kprobe: g}, replaces: arg1}") != first
    timed = meaning("latency: {until: {kprobe: g}}")
    assert meaning("latency: {from: entry, until: {kprobe: g}}") == timed
    assert meaning("latency: {from: return, until: {kprobe: g}}") != timed


def test_an_age_is_a_duration_or_a_number_of_seconds():
    dice = random.Random(28)
    for _ in range(500):
        number, unit = f"{dice.randrange(10_000)}.{dice.randrange(100)}", dice.choice(["", *quantities.SECONDS_IN])
        assert quantities.seconds_or_duration(number + unit) == float(
            Fraction(number) * quantities.SECONDS_IN[unit or "s"]
        )
        assert quantities.seconds_or_duration(dice.choice(["-1", "x", "", "inf", "1 1"]) + unit) is None
