"""C that records one hit in each of a probe's metrics."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.columns import emit_columns
from perfbpfd.compiling.compiler.emit.expressions import Expressions
from perfbpfd.compiling.compiler.emit.writer import Writer, literal
from perfbpfd.compiling.compiler.layout.arena import Series
from perfbpfd.compiling.compiler.layout.records import RecordLayout
from perfbpfd.probes.language import native_buckets, updates
from perfbpfd.probes.language.updates import HALF_WORD_BITS, Update


def read_amount(reader: Expressions, amount: tree.Amount) -> str:
    """Read a measure's value, and leave the program if it cannot be recorded."""
    out = reader.out
    result = reader.word(amount.node)
    value = out.variable(result.code)
    if result.statuses:
        out.add(f"LOSE_IF_FAILED({result.fault});")
    if amount.is_lost_if_negative:
        out.add(f"if ((s64){value} < 0) LEAVE(negative);")
    return value


def _fill_keys(reader: Expressions, hook: tree.RecordingHook, all_series: Sequence[Series]) -> None:
    """Fill each metric's key. The probe's labels are read once and copied, so that all metrics see the same."""
    keys: list[tuple[RecordLayout, tree.Metric]] = [
        (series.slots.key, metric) for series, metric in zip(all_series, hook.metrics, strict=True) if series.slots
    ]
    shared = len(hook.labels)
    if shared and keys:
        first_key, _ = keys[0]
        emit_columns(reader, first_key, hook.labels)
        size = first_key.size_before(shared)
        for key, _ in keys[1:]:
            reader.out.add(f"COPY(&F->{key.struct.name}, &F->{first_key.struct.name}, {size});")
    for key, metric in keys:
        emit_columns(reader, key, metric.own_labels, first=shared)


def _bucket_of(value: str, limits: Sequence[int], first: int = 0) -> str:
    """A binary search for the number of the first limit that the value does not pass, counted from `first`."""
    if not limits:
        return str(first)
    middle = len(limits) // 2
    below = _bucket_of(value, limits[:middle], first)
    above = _bucket_of(value, limits[middle + 1 :], first + middle + 1)
    return f"({value} <= {literal(limits[middle])} ? {below} : {above})"


def _update(out: Writer, steps: Sequence[Update], value: str, is_wide: bool, add: str, count: str) -> None:
    """Change the words at `series`. Totals only ever grow, word by word.

    `add` is the macro that adds to one, and `count` the statement that counts a hit in the word `{}`.
    """
    for update in steps:
        match update:
            case updates.CountHit(word):
                out.add(count.format(f"series[{word}]"))
            case updates.CountInBucket(limits, native_edges) if native_edges:
                cells = len(limits) + 1 + native_buckets.LAST_STEP
                out.add(
                    f"u64 bucket = SETTLE({_bucket_of(value, limits)}), shifted = {value}, cell = bucket;",
                    "if (shifted) {",
                    f"    cell = SETTLE(cell + 1 + {native_buckets.PER_DOUBLING} * SHIFT_TO_TOP(shifted));",
                    f"    cell = SETTLE(cell + {_bucket_of('shifted', native_edges)});",
                    "}",
                    count.format(f"*ELEMENT(series, cell, {cells})"),
                )
            case updates.CountInBucket(limits):
                out.add(f"u64 bucket = {_bucket_of(value, limits)};", count.format("series[bucket]"))
            case updates.AddValue(word, upper_word) if upper_word is not None and is_wide:
                upper_half = out.variable(f"{value} >> {HALF_WORD_BITS}")
                with out.block(f"if (UNLIKELY({upper_half}))"):
                    out.add(f"{add}(series[{upper_word}], {upper_half});")
                out.add(f"{add}(series[{word}], (u32){value});")
            case updates.AddValue(word):
                out.add(f"{add}(series[{word}], {value});")
            case updates.AddSplit(first_word, states):
                out.add(*(f"{add}(series[{word}], {state});" for word, state in enumerate(states, first_word)))
            case updates.KeepLatest(count_word, value_word, time_word):
                out.add(
                    f"ONCE(series[{value_word}]) = {value};",
                    f"ONCE(series[{time_word}]) = now();",
                    f"PUBLISH(series[{count_word}], 1);",
                )


def _define_key(out: Writer, number: int, key: RecordLayout) -> None:
    """Tell the prelude which words of a metric's key to hash and compare."""
    parts: list[str] = []
    done = 0
    for words in key.long_strings():
        parts += (f"ALL_WORDS(STEP, {done}, {words.start})", f"WORDS_IN_USE(STEP, {words.start}, {words.stop})")
        done = words.stop
    parts.append(f"ALL_WORDS(STEP, {done}, {key.struct.words})")
    out.add(f"#undef KEY_{number}", f"#define KEY_{number}(STEP) {' '.join(parts)}")


def add_to_series(
    out: Writer, number: int, series: Series, steps: Sequence[Update], value: str, is_wide: bool = True
) -> None:
    """Record a value in the metric with this number. Its key and its exemplar must be in the frame."""
    add, lanes = ("ATOMIC_ADD", series.slots.lanes) if series.slots else ("ADD_OWN", 0)
    with out.block():
        if series.slots:
            _define_key(out, number, series.slots.key)
            out.add(f"u64 *series = FIND_SERIES({number}, {series.slots.keys_map}, {lanes});")
        else:
            out.add(f"u64 *series = CPU->series_{number};")
        count = f"if (UNLIKELY(COUNT_AND_TELL({{}}))) LOOK_FOR_SHARING({number}, {lanes}, series);"
        _update(out, steps, value, is_wide, add, count if lanes else f"{add}({{}}, 1);")
        if series.exemplars:
            out.add(f"KEEP_EXEMPLAR({number}, series + {len(series.feeds)}, bucket, {series.exemplars[1]}, {value});")


def read_for_metrics(reader: Expressions, hook: tree.RecordingHook, all_series: Sequence[Series]) -> list[str]:
    """Fill each metric's key, and return its value.

    All that can lose the hit comes before the first update, so it goes to every metric or to none.
    """
    values = [read_amount(reader, metric.amount) if metric.amount else "0" for metric in hook.metrics]
    _fill_keys(reader, hook, all_series[: len(hook.metrics)])
    return values


def update_metrics(
    reader: Expressions, hook: tree.RecordingHook, all_series: Sequence[Series], values: Sequence[str]
) -> None:
    """Record the hit, with the values that `read_for_metrics` has given."""
    if hook.split:
        reader.out.add(f"SPLIT_LATENCY({', '.join(reader.word(node).code for node in hook.split)});")
    for number, (metric, series, value) in enumerate(zip(hook.metrics, all_series, values, strict=False)):
        if series.exemplars:
            emit_columns(reader, series.exemplars[0], metric.exemplar)
        is_wide = metric.amount is not None and metric.amount.can_exceed_32_bits
        add_to_series(reader.out, number, series, metric.updates, value, is_wide)
