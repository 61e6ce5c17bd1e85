"""Kernel code that no reading of kallsyms shows: modules that go at once, and init functions."""

import concurrent.futures
import time

import pytest

from perfbpfd.base.clock import Clock
from perfbpfd.host.kernel_addresses import AddressTable, Loads
from perfbpfd.host.netlink import Uevent
from perfbpfd.reading.readers import names as host_names
from perfbpfd.reading.readers.base import NameNotReady
from tests.support.daemon import PATIENCE

KERNEL = b"ffffffff81000000 T _stext\nffffffffc0009000 t steady_open\t[steady]\n"
OLD = b"ffffffffc0001000 t old_open\t[old]\nffffffffc0002000 d old_table\t[old]\n"
NEW = b"ffffffffc0001000 t new_open\t[new]\nffffffffc0002000 d new_table\t[new]\n"
ELSEWHERE = b"ffffffffc0005000 t other_open\t[other]\n"
SHARED, VARIABLE, IN_STEADY = 0xFFFFFFFFC0001004, 0xFFFFFFFFC0002000, 0xFFFFFFFFC0009004


def table_after(first, *readings):
    """Each later reading is its text, and then the modules whose uevents have come since the last."""
    table = AddressTable(KERNEL + first)
    for text, *loaded in readings:
        table = AddressTable(KERNEL + text, table, Loads(loaded))
    return table


def now_and_later(find, address=SHARED, **options):
    found = (find(address, when, **options) for when in (None, time.monotonic_ns() + 60 * 10**9))
    return [symbol and symbol.name for symbol in found]


@pytest.mark.parametrize(
    ("first", "readings", "later"),
    [
        (b"", [(NEW, "brief", "new")], "new_open"),
        (b"", [(b"", "brief"), (NEW, "new")], "new_open"),
        (b"", [(NEW, "new", "new")], "new_open"),
        (OLD, [(b"", "brief")], None),
        (OLD, [(OLD, "brief", "old")], "old_open"),
        (OLD, [(OLD, "brief"), (b"",), (NEW, "new")], "new_open"),
    ],
)
def test_a_module_that_came_and_went_may_have_been_wherever_others_have_changed(first, readings, later):
    table = table_after(first, *readings)
    assert now_and_later(table.function, may_be_init=False) == [None, later]
    assert now_and_later(table.nearest) == [None, later]
    assert now_and_later(table.function, IN_STEADY) == ["steady_open"] * 2


@pytest.mark.parametrize("readings", [[(NEW, "new")], [(NEW,), (NEW, "new")], [(NEW,), (b"", "new")]])
def test_a_uevent_may_come_after_the_reading_that_shows_its_module(readings):
    assert now_and_later(table_after(b"", *readings).function)[0] == "new_open"


def test_lost_uevents_may_have_told_of_any_module():
    table = AddressTable(KERNEL + NEW, AddressTable(KERNEL), Loads(has_lost_any=True))
    assert now_and_later(table.function, may_be_init=False) == [None, "new_open"]


@pytest.mark.parametrize(
    "readings", [[(ELSEWHERE + NEW, "other", "new")], [(ELSEWHERE, "other"), (ELSEWHERE + NEW, "new")]]
)
def test_a_new_module_may_lie_where_unlisted_init_functions_were(readings):
    table = table_after(b"", *readings)
    assert now_and_later(table.function) == [None, "new_open"]
    assert now_and_later(table.function, may_be_init=False) == ["new_open"] * 2


def test_init_functions_may_lie_where_a_module_was_but_not_where_one_is():
    assert now_and_later(table_after(OLD, (ELSEWHERE, "other")).function) == [None, None]
    assert now_and_later(table_after(OLD, (OLD + ELSEWHERE, "other")).function) == ["old_open"] * 2


def test_the_nearest_symbol_is_never_another_modules():
    table = table_after(OLD, (NEW, "new"))
    assert now_and_later(table.nearest) == [None, "new_open"]
    assert now_and_later(table.nearest, VARIABLE) == [None, "new_table"]
    assert now_and_later(table.nearest, VARIABLE + 0x1000) == now_and_later(table.nearest, IN_STEADY + 0x1000)
    assert now_and_later(table.nearest, IN_STEADY + 0x1000) == [None, None]


@pytest.mark.parametrize(
    ("datagram", "uevent"),
    [
        (b"add@/module/veth\0ACTION=add\0SUBSYSTEM=module\0", Uevent("module", "veth")),
        (b"remove@/module/veth\0ACTION=remove\0SUBSYSTEM=module\0", Uevent("module")),
        (b"add@/module/veth\0ACTION=add\0SUBSYSTEM=module\0SYNTH_UUID=0\0", Uevent("module")),
        (b"add@/devices/virtual/block/loop0\0ACTION=add\0SUBSYSTEM=block\0", Uevent("block")),
    ],
)
def test_only_a_real_load_names_its_module(datagram, uevent):
    assert Uevent.parse(datagram) == uevent


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Sets the modules that HostNames finds in /proc."""
    monkeypatch.setattr(host_names, "Path", lambda path: tmp_path / path.removeprefix("/proc/"))

    def write(module, symbols):
        (tmp_path / "modules").write_text(f"{module} 4096 0 - Live 0xffffffffc0001000\n")
        (tmp_path / "kallsyms").write_bytes(KERNEL + symbols)

    return write


@pytest.fixture
def names(load):
    load("old", OLD)
    names = host_names.HostNames(Clock())
    names.read_symbols()
    yield names
    names.close(PATIENCE)


def test_uevents_tell_of_a_change_that_has_left_the_modules_as_they_were(names):
    names.note_lost_uevents()
    assert names.read_symbols().function(SHARED).name == "old_open"
    for module in ("brief", "old"):
        names.note_loaded_module(module)
    assert names.read_symbols().function(SHARED) is None


def test_a_module_that_came_while_nobody_listened_may_not_have_been_the_only_one(names, load):
    load("other", OLD + ELSEWHERE)
    names.note_lost_uevents()
    assert now_and_later(names.read_symbols().function, 0xFFFFFFFFC0005000) == [None, "other_open"]


def test_the_exporters_decoders_get_no_name_from_a_stale_table(names, load):
    load("new", NEW)
    assert names.without_waiting.nearest_symbols((0xFFFFFFFF81000000,))[0].name == "_stext"
    with pytest.raises(NameNotReady):
        names.without_waiting.nearest_symbols((SHARED, IN_STEADY))
    assert not concurrent.futures.wait(names.searches(), PATIENCE).not_done
    found = names.without_waiting.nearest_symbols((SHARED, IN_STEADY))
    assert [each and each.name for each in found] == [None, "steady_open"]
