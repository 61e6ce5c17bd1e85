"""`buckets: native`: every value is in the bucket that Prometheus's definition gives it."""

import random
from collections import Counter
from fractions import Fraction

from tests.support.workloads import run

FACTORS = {"bytes": Fraction(1), "seconds": Fraction(1, 10**9), "things": Fraction(3, 7 * 10**6) * 7}
PROBES = """
    p:
      uprobe: TARGET:call
      metrics:
        a: {histogram: {value: arg0.as(u64), unit: bytes, buckets: native}}
        b: {histogram: {value: arg0.as(u64), unit: ns, buckets: native, exemplar: [pid]}, labels: [comm]}
        c: {histogram: {value: arg0.as(u64), unit: things, scale: 0.000003, buckets: native}}
        classic: {histogram: {value: arg0.as(u64), unit: ns}}
"""


def first_true(condition, low, high):
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if condition(middle) else (middle + 1, high)
    return low


def bucket_of(value, factor):
    """The first whose edge, 2 ** (bucket / 8), is not below the value."""
    return first_true(lambda bucket: (value * factor) ** 8 <= Fraction(2) ** bucket, -400, 600)


def values_at_edges():
    """Those on either side of some edges of each factor, and of the classic buckets."""
    rng, values = random.Random(15), [*range(40), 10**9, 10**9 + 1, 2500, 2501, 2**63, 2**64 - 1]
    for factor in FACTORS.values():
        for bucket in rng.sample(range(bucket_of(1, factor), bucket_of(2**64 - 1, factor)), 60):
            above = first_true(lambda value, f=factor, b=bucket: (value * f) ** 8 > Fraction(2) ** b, 1, 2**64)
            values += [above - 1, above]
    return values


def test_each_value_is_in_its_bucket_of_both_kinds(engine, configure, target):
    values = values_at_edges()
    engine.apply(configure(PROBES))
    run(target, *(word for value in values for word in ("one", value)))
    [probe] = engine.snapshot().probes
    *native, classic = probe.families
    for family, factor in zip(native, FACTORS.values(), strict=True):
        counted = {bucket: count for bucket, [count] in family.native.columns.items()}
        assert counted == Counter(bucket_of(value, factor) for value in values if value)
        assert list(counted) == sorted(counted)
        assert list(family.native.zeros) == [values.count(0)]
    assert [list(column) for column in native[1].columns] == [list(column) for column in classic.columns]
    assert (probe.books["recorded"], classic.native) == (len(values), None)
