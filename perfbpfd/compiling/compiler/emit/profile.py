"""C that takes one hit in so many, and adds its stacks to the probe's profile."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.columns import emit_columns
from perfbpfd.compiling.compiler.emit.expressions import Expressions
from perfbpfd.compiling.compiler.emit.metrics import add_to_series
from perfbpfd.compiling.compiler.layout.probe import SharedLayout
from perfbpfd.compiling.compiler.layout.records import RecordLayout


def _fill_key(reader: Expressions, hook: tree.RecordingHook, shared: SharedLayout, key: RecordLayout) -> None:
    """The first metric's labels, and then the kernel's stack."""
    assert hook.profile
    if slots := shared.metrics[0].slots:
        reader.out.add(f"COPY(&F->{key.struct.name}, &F->{slots.key.struct.name}, {slots.key.struct.size});")
    emit_columns(reader, key, hook.profile.kernel, first=len(hook.profile_labels))


def emit_sampled(reader: Expressions, hook: tree.RecordingHook, shared: SharedLayout, values: Sequence[str]) -> None:
    """Leave unless the hit is sampled, and then take its stacks. `values` are those of the probe's metrics."""
    out, profile = reader.out, hook.profile
    weight, number = values[0] if profile and profile.weighs_by_value else "1ULL", len(hook.metrics)
    if hook.sample > 1:
        if profile:
            add_to_series(out, number + 1, shared.metrics[number + 1], profile.updates, weight)
        out.add(f"if (!IS_SAMPLED({hook.sample})) goto out;")
    if profile is None:
        return
    slots, user_key = shared.metrics[number].slots, shared.user_stacks and shared.user_stacks.key
    if key := slots.key if slots else user_key:
        _fill_key(reader, hook, shared, key)
    if profile.user:
        # The stack is sent before it is counted, so that one on its way is never taken for lost.
        reader.send_user_stack(profile.user, key=f"&F->{key.struct.name}" if key else "0", weight=weight)
    add_to_series(out, number, shared.metrics[number], profile.updates, weight)
