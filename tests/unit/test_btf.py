"""Finding functions in this kernel's BTF."""

import random

from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts
from perfbpfd.host.libbpf import libbpf


def test_the_index_of_functions_finds_what_libbpf_finds():
    """The sample has functions, other types and names that are nothing, and is large enough for an index."""
    btf, chance = Facts().btf(), random.Random(26)
    names = {btf.name_of(type_id) for type_id in chance.sample(range(1, btf._end_of_ids), 600)} - {""}
    names = sorted(names | {name[:-1] + "?" for name in chance.sample(sorted(names), 50)})
    chance.shuffle(names)
    true = [max(0, libbpf().btf__find_by_name_kind(btf._pointer, name.encode(), FUNC)) for name in names]
    assert 100 < sum(map(bool, true)) < len(true) - 50
    assert [btf.find(name, FUNC) for name in names] == true
    assert "_function_offsets" in vars(btf)
