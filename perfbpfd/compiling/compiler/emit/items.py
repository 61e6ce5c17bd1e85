"""C that begins and ends the items of `outstanding`."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.columns import emit_columns
from perfbpfd.compiling.compiler.emit.expressions import Expressions
from perfbpfd.compiling.compiler.emit.metrics import read_amount
from perfbpfd.compiling.compiler.layout.items import ItemsLayout
from perfbpfd.probes.language.layout import Layout
from perfbpfd.probes.language.nodes import Node

# The stack's id for an item that has only a kernel stack. It is not 0, and lacks the flag STACK_IS_UNIQUE.
_NO_USER_STACK = 1


def fill_key(reader: Expressions, key: Sequence[Node], struct: Layout, leave_if_failed: str) -> None:
    """Read the parts of a key into the frame. The macro `leave_if_failed` gets the status of each."""
    for node, field in zip(key, struct.fields, strict=True):
        part = reader.store(node, f"F->{struct.name}.{field}")
        if part.statuses:
            reader.out.add(f"{leave_if_failed}({part.fault});")


def emit_replacement(reader: Expressions, items: tree.Items, layout: ItemsLayout, has_start: bool) -> None:
    """End the item that this call has replaced. One that began during the call is another thread's, at the same key."""
    if items.replaces:
        with reader.out.block():
            fill_key(reader, items.replaces, layout.key, "LOSE_IF_FAILED")
            reader.out.add(f"END_ITEM({'F->call.since' if has_start else 'ANY_TIME'});")


def emit_stack_id(reader: Expressions, items: tree.Items, is_sampled: str) -> str:
    """Take the user stack, before any value is read that the verifier would carry through that.

    Returns C for the id of the item's stack, which is 0 if it is to have none.
    """
    if not items.has_stacks:
        return "0"
    stack_id = reader.out.variable("0")
    with reader.out.block(f"if ({is_sampled})"):
        named = reader.word(items.user_stack).code if items.user_stack else _NO_USER_STACK
        reader.out.add(f"{stack_id} = {named};")
    return reader.out.variable(f"SETTLE({stack_id})")


def emit_item(reader: Expressions, items: tree.Items, layout: ItemsLayout, stack_id: str) -> None:
    """Add an item, or leave if that cannot be done."""
    out = reader.out
    fill_key(reader, items.key, layout.key, "LOSE_IF_LONG_OR_FAILED" if items.may_have_long_key else "LOSE_IF_FAILED")
    out.add(f"F->item.weight = {read_amount(reader, items.amount) if items.amount else 1};")
    if owner := items.owner:
        out.add(f"FILL_OWNER({owner.leader}, {owner.pid}, {owner.started}, {owner.execs});")
    else:
        out.add("F->account.leader = F->account.pid = F->account.started = F->account.execs = 0;")
    emit_columns(reader, layout.account, items.labels)
    emit_columns(reader, layout.group, items.kernel_stack)
    out.add(f"BEGIN_ITEM({stack_id});")


def keeper_statement(items: tree.Items) -> str:
    is_gone = f"OWNER_IS_GONE({', '.join(map(str, items.owner[1:]))})" if items.owner else "0"
    return f"RUN_KEEPER({is_gone});"
