"""The programs through which the daemon uses maps, against a dict. No call on a map's entries may help them."""

import random
import struct

import pytest

from perfbpfd.host import quiet_maps
from perfbpfd.kernel import bpf

pytestmark = pytest.mark.one_kernel(1)


def forbid_calls_on_entries(monkeypatch):
    for name in ("lookup", "update", "delete", "items"):
        monkeypatch.setattr(bpf.Map, name, lambda *_: pytest.fail("this call makes the kernel skip probes"))


def test_a_hash_map_behaves_as_a_dict(monkeypatch):
    forbid_calls_on_entries(monkeypatch)
    chance, model = random.Random(25), {}
    table = bpf.Map.create(bpf.MapSpec("test", bpf.MAP_HASH, 8, 600, 1000), cpus=1)
    with table.handle:
        editor = quiet_maps.editor(table)
        for _ in range(600):
            key = struct.pack("Q", chance.randrange(200))
            assert editor.lookup(key) == model.get(key)
            if chance.random() < 0.7:
                editor.update(key, model.setdefault(key, chance.randbytes(600)))
            else:
                assert editor.delete(key) == (model.pop(key, None) is not None)
        assert dict(quiet_maps.items(table)) == model


def test_an_array_gives_the_entries_that_are_in_use(monkeypatch):
    used = {struct.pack("I", index): struct.pack("Q", index + 1) for index in (0, 32767, 32768, 99999)}
    table = bpf.Map.create(bpf.MapSpec("test", bpf.MAP_ARRAY, 4, 8, 100_000), cpus=1)
    with table.handle:
        for key, value in used.items():
            table.update(key, value)
        forbid_calls_on_entries(monkeypatch)
        assert dict(quiet_maps.items(table, skip_unused=True)) == used
        assert len(list(quiet_maps.items(table))) == 100_000
