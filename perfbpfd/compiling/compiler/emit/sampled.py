"""C that takes one hit in so many, adds its stacks to the probe's profile and sends its event."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.columns import emit_columns
from perfbpfd.compiling.compiler.emit.expressions import Expressions
from perfbpfd.compiling.compiler.emit.metrics import add_to_series
from perfbpfd.compiling.compiler.layout.probe import SharedLayout
from perfbpfd.compiling.compiler.layout.records import FAULTS, ColumnFields, RecordLayout
from perfbpfd.probes.language.nodes import UserStack


def _fill_key(reader: Expressions, hook: tree.RecordingHook, shared: SharedLayout, key: RecordLayout) -> None:
    """The first metric's labels, and then the kernel's stack."""
    assert hook.profile
    if slots := shared.metrics[0].slots:
        reader.out.add(f"COPY(&F->{key.struct.name}, &F->{slots.key.struct.name}, {slots.key.struct.size});")
    emit_columns(reader, key, hook.profile.kernel, first=len(hook.profile_labels))


def _stack_fields(hook: tree.RecordingHook, shared: SharedLayout) -> list[ColumnFields]:
    """Where the event has `ustack`."""
    if shared.event is None:
        return []
    columns = zip(hook.event, shared.event.columns, strict=True)
    return [fields for column, fields in columns if isinstance(column.node, UserStack)]


def _send_user_stack(reader: Expressions, hook: tree.RecordingHook, shared: SharedLayout, weight: str) -> str:
    """Take the stack once, for the profile and for all fields of the event. Returns the weight, for use afterwards.

    The verifier goes through this code again for each state in which it arrives, and can afford that only twice.
    So all that is used afterwards first goes through SETTLE, which hides from it the path that a value came by.
    """
    assert shared.user_stacks
    out = reader.out
    of_profile = hook.profile.user if hook.profile else None
    stack = of_profile or next(column.node for column in hook.event if isinstance(column.node, UserStack))
    in_event = _stack_fields(hook, shared)
    ticket = f"F->event.{in_event[0].value}" if in_event else "0"
    for fields in in_event[1:]:
        out.add(f"F->event.{fields.value} = {ticket};")
    if shared.event:
        out.add("SETTLE_WORDS(&F->event, sizeof(F->event));")
    weight = out.variable(f"SETTLE({weight})") if of_profile else "0"
    key = f"&F->{shared.user_stacks.key.struct.name}" if shared.user_stacks.key else "0"
    if hook.items and hook.items.user_stack:
        status = out.variable(f"SEND_KEPT_STACK(0, {ticket}, 0, F->group.stack)")
    else:
        status = reader.send_user_stack(stack, key, ticket, weight)
    for fields in in_event:
        out.add(f"F->event.{FAULTS} |= FAULT_BIT({status}, {fields.fault_bit});")
    return weight


def emit_sampled(
    reader: Expressions, hook: tree.RecordingHook, shared: SharedLayout, values: Sequence[str], is_sampled: str
) -> None:
    """Leave unless the hit `is_sampled`, and then take its stacks and send its event. `values` are the metrics'."""
    out, profile = reader.out, hook.profile
    weight, number = values[0] if profile and profile.weighs_by_value else "1ULL", len(hook.metrics)
    if hook.sample > 1:
        if profile:
            add_to_series(out, number + 1, shared.metrics[number + 1], profile.updates, weight)
        out.add(f"if (!{is_sampled}) goto out;")
    if profile:
        slots, user_key = shared.metrics[number].slots, shared.user_stacks and shared.user_stacks.key
        if key := slots.key if slots else user_key:
            _fill_key(reader, hook, shared, key)
        if not profile.user:
            add_to_series(out, number, shared.metrics[number], profile.updates, weight)
    if shared.event:
        out.add("F->event.time = now();")
        emit_columns(reader, shared.event, hook.event)
    if (profile and profile.user) or _stack_fields(hook, shared):
        weight = _send_user_stack(reader, hook, shared, weight)
    if profile and profile.user:
        # The stack is sent before it is counted, so that one on its way is never taken for lost.
        add_to_series(out, number, shared.metrics[number], profile.updates, weight)
    if shared.event:
        out.add("SEND_EVENT();")
