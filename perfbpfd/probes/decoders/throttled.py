"""throttled(): whether a task is kept from its CPU by the quota of its cgroup."""

from __future__ import annotations

from perfbpfd.base.errors import mismatch
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.plain import Number
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member, struct_named
from perfbpfd.probes.language.nodes import Bound, Let, Literal, Operation, Operator
from perfbpfd.probes.language.types import UINT64, Struct, pointed_to
from perfbpfd.probes.language.values import Value

# Up to this number, a priority is that of a real-time or deadline task, to which no such quota applies.
_LAST_REAL_TIME_PRIORITY = 99


def _capture(types: Types, value: Value) -> Value:
    holder = pointed_to(value.type)
    if not (isinstance(holder, Struct) and holder.name == "task_struct"):
        raise mismatch(f"throttled() needs a task, and this is {value.type.spelling}")
    # A kernel without CONFIG_CFS_BANDWIDTH has no quotas.
    if not struct_named(types, "cfs_rq").member("throttle_count"):
        return Value(UINT64, Literal(0))
    # What the verifier knows of an address would be lost in a Let.
    is_known = isinstance(value.node, nodes.KnownAddress)
    task = value if is_known else Value(value.type, Bound())
    # The queue counts the quotas that are used up, its own and those of the cgroups above it.
    queue = member(member(task, "se"), "cfs_rq")
    is_used_up = Operation(Operator.LESS, Literal(0), member(queue, "throttle_count").word)
    applies = Operation(Operator.LESS, Literal(_LAST_REAL_TIME_PRIORITY), member(task, "prio").word, signed=True)
    is_throttled = nodes.Choice(is_used_up, applies, Literal(0))
    return Value(UINT64, is_throttled if is_known else Let(value.word, is_throttled))


DECODERS = [Decoder("throttled", Number(False), _capture, reads_memory=True, prints_names=False)]
