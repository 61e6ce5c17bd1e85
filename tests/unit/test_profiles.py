"""The arithmetic of profiles, the options for them, and what the unwinder makes of files."""

import random
import shutil
import time
from dataclasses import replace
from fractions import Fraction

import pytest

from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import ConfigError
from perfbpfd.host.kernel_addresses import AddressTable
from perfbpfd.host.maps import Mapping
from perfbpfd.outputs.export import profile_transfer
from perfbpfd.outputs.export.profile import LOST, OVERFLOW, Frame, Profile
from perfbpfd.outputs.export.profile_formats import FORMATS
from perfbpfd.probes.config.load import load_text
from perfbpfd.reading.inventory.programs import CodeSymbol
from perfbpfd.reading.inventory.symbols import SymbolTable
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.profile import StackTable
from perfbpfd.reading.stacks import frames
from perfbpfd.reading.stacks.messages import Counted
from perfbpfd.reading.stacks.space import Space
from tests.support.daemon import sh
from tests.support.unwinding import files_in_this_process
from tests.support.workloads import build


def stack(name):
    return ("label",), (Frame("main"), Frame(name, "/bin/x", 16, "ab"))


def profile(counted, total=None, factor=Fraction(1), start=1.0):
    return Profile("probe", "count", factor, ("name",), counted, total, start, 2.0)


def test_scaled_weights_add_up_and_each_is_within_one():
    numbers = random.Random(14)
    for _ in range(200):
        counted = {stack(str(n)): numbers.randrange(1, 1000) for n in range(numbers.randrange(1, 30))}
        total, factor = numbers.randrange(1, 10**6), Fraction(numbers.randrange(1, 9), numbers.randrange(1, 9))
        weights = profile(counted, total, factor).weights()
        assert abs(sum(weights.values()) - total * factor) <= Fraction(1, 2)
        scale = total * factor / sum(counted.values())
        assert all(abs(weights.get(each, 0) - weight * scale) <= 1 for each, weight in counted.items())


def test_hits_of_which_none_was_sampled_are_lost():
    assert profile({}, total=7).weights() == {LOST: 7}


def test_a_window_leaves_out_what_only_moved_to_the_overflow():
    before = profile({stack("idle"): 100, stack("busy"): 5, OVERFLOW: 1})
    after = profile({stack("busy"): 8, stack("new"): 2, OVERFLOW: 105})
    assert after.since(before).weights() == {stack("busy"): 3, stack("new"): 2, OVERFLOW: 4}
    assert profile({stack("busy"): 2}, start=1.5).since(before).weights() == {stack("busy"): 2}


def test_a_profile_survives_the_control_socket():
    made, pprof = profile({stack("a"): 1, LOST: 4}, total=30, factor=Fraction(1, 3)), FORMATS["pprof"]
    loaded = profile_transfer.load(profile_transfer.dump(pprof.encode(pprof.tree(made), profile_transfer.lines)))
    assert loaded == replace(made, counted={stack("a"): 2, LOST: 8}, total=None, factor=1, is_trimmed=True)


def test_idle_stacks_make_room_in_a_full_table():
    table, names = StackTable(), HostNames(Clock())
    table.max_stacks = 1
    for name, weight, now in ("old", 5, 100), ("early", 3, 200), ("late", 2, 800):
        packed = frames.packed(Frame(name))
        table.add(Counted(0, b"", 0, {packed: weight}), frames.frames_of([packed]), None, names, now)
    assert profile(table.counted(total=11)).weights() == {((), (Frame("late"),)): 2, OVERFLOW: 8, LOST: 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("kprobe: f, profile: [stack]", "user"),
        ("kprobe: f, profile: {stacks: user, max_stacks: 0}", "from 1"),
        ("kprobe: f, sample: 10", "there is neither"),
        ("uprobe: /bin/x:f, profile: kernel", "no kernel stack"),
        ("kprobe: f, profile: user, latency: {key: [arg0], until: {kprobe: g, events: [ustack]}}", "not both"),
        ("kprobe: f, labels: [ustack]", "only for events"),
        ("kprobe: f, events: {x: ustack + 1}", "whole field"),
        ("syscall: read, labels: [caller]", "cannot supply caller"),
        ("kprobe: f, sum: {value: arg0, exemplar: [pid]}", "exemplar"),
        (f"kprobe: f, latency: {{exemplar: {{{'a' * 40}: pid, {'b' * 40}: tid}}}}", "128 characters"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        load_text(f"probes: {{p: {{{options}}}}}")


KERNEL = b"ffffffff81000000 T _stext\n"
IN_MODULE = 0xFFFFFFFFC0001104


def names_in_turn(texts, address, **options):
    """The name of an address for a hit just after the last of these readings, and for a much later one."""
    table = None
    for text in texts:
        table = AddressTable(KERNEL + text, table)
    found = (table.function(address, when, **options) for when in (None, time.monotonic_ns() + 60 * 10**9))
    return [symbol and symbol.name for symbol in found]


def test_an_address_that_two_modules_have_had_gets_no_name_until_that_doubt_is_over():
    old = b"ffffffffc0001000 t one\t[old]\nffffffffc0001100 t two\t[old]\n"
    new = b"ffffffffc0001000 t other\t[new]\nffffffffc0001200 t last\t[new]\n"
    assert names_in_turn([old, old], IN_MODULE) == ["two", "two"]
    assert names_in_turn([old, b""], IN_MODULE) == ["two", None]
    assert names_in_turn([old, b"", old], IN_MODULE) == ["two", "two"]
    assert names_in_turn([old, new], IN_MODULE) == names_in_turn([old, b"", new], IN_MODULE) == [None, "other"]
    assert names_in_turn([old], IN_MODULE + 0x1000) == [None, None], "the next page is another's"


def test_init_functions_have_names_only_while_a_hit_can_have_been_in_them():
    others = b"ffffffffc0005000 t loop_open\t[loop]\nffffffffc0006000 t ifb_open\t[ifb]\nffffffffc0007000 t f\t[fuse]\n"
    of_loop, of_ifb = b"ffffffffc0001010 T loop_init\t[loop]\n", b"ffffffffc0001000 T ifb_init\t[ifb]\n"
    veth = b"ffffffffc0001000 t veth_newlink\t[veth]\n"
    assert names_in_turn([b"", others + of_loop], IN_MODULE) == ["loop_init", None]
    assert names_in_turn([others + of_loop, others + of_ifb + of_loop], IN_MODULE) == ["ifb_init", None]
    assert names_in_turn([b"", others + of_ifb + of_loop], IN_MODULE) == [None, None]
    in_its_place = [b"", veth + others + of_loop]
    assert names_in_turn(in_its_place, IN_MODULE) == [None, "veth_newlink"]
    assert names_in_turn(in_its_place, IN_MODULE, may_be_init=False) == ["veth_newlink", "veth_newlink"]


def test_bpf_code_is_named_as_it_was_at_the_time():
    table = SymbolTable()
    for name, gone_at in ("first", 10), ("second", 20), ("third", None):
        table.add(CodeSymbol(address=0x1000, size=64, name=name))
        if gone_at:
            table.remove(0x1000, gone_at)
    assert [table.name(0x1004, when) for when in (5, 15, 25, None)] == ["first", "second", "third", "third"]


def name_at(path, offset, mapped_at=1 << 62):
    """As in a process that has ended, and had the whole file at 0x10000."""
    mapping = Mapping(0x10000, 0x10000 + (1 << 20), 0, (0, 0), path.stat().st_ino, str(path), mapped_at)
    space = Space(files_in_this_process(), (1 << 30,), 0, [mapping])
    [frame] = frames.frames_of([space.named_rule(0x10000 + offset)[0]]).values()
    return frame.name


def test_functions_and_stubs_are_named_only_from_the_file_that_was_mapped(tmp_path):
    path = tmp_path / "paths"
    shutil.copy(build("paths"), path)
    leaf, stub = (int(sh(f"objdump -d {path} | grep '<{name}>:'").split()[0], 16) for name in ("leaf", "qsort@plt"))
    assert [name_at(path, leaf + 1), name_at(path, stub + 1)] == ["leaf", "qsort@plt"]
    assert name_at(path, leaf + 1, mapped_at=0) == f"paths+{leaf + 1:#x}"
    path.write_bytes(path.read_bytes()[:5000])
    assert name_at(path, leaf + 1) == f"paths+{leaf + 1:#x}"
