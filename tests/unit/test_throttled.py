"""throttled(), which must not keep a probe from a kernel that has no CPU quotas."""

from types import SimpleNamespace

import pytest

from perfbpfd.base.errors import ProbeError
from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.language.nodes import Bound, Literal
from perfbpfd.probes.language.types import Struct, pointer_to
from perfbpfd.probes.language.values import Value

EMPTY_STRUCTS = SimpleNamespace(named=lambda spelling: Struct(spelling.split()[1], 0, spelling, list))


def throttled(struct):
    return decoders()["throttled"].apply(EMPTY_STRUCTS, Value(pointer_to(EMPTY_STRUCTS.named(struct)), Bound()))


def test_without_the_fields_of_quotas_it_is_0():
    assert throttled("struct task_struct").node == Literal(0)


def test_it_takes_only_a_task():
    with pytest.raises(ProbeError, match=r"throttled\(\) needs a task, and this is struct sock \*"):
        throttled("struct sock")
