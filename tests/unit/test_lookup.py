"""Looking names up off the loop."""

import concurrent.futures
import pwd
import queue
import struct
from types import SimpleNamespace

import pytest

from perfbpfd.base.clock import Clock
from perfbpfd.host.kernel_addresses import AddressTable
from perfbpfd.reading.readers import names as host_names
from perfbpfd.reading.readers.base import NameNotReady
from perfbpfd.reading.readers.lookup import Lookup
from tests.support.daemon import PATIENCE, wait_for


@pytest.fixture
def answers():
    """Each search takes the next mapping from here as its result, or raises the next error."""
    return queue.SimpleQueue()


@pytest.fixture
def new_lookup(answers):
    def find(keys):
        found = answers.get(timeout=PATIENCE)
        if isinstance(found, Exception):
            raise found
        return found.items()

    made = []
    yield lambda **options: made.append(Lookup("test", find, **options)) or made[-1]
    for lookup in made:
        lookup.close(PATIENCE)


def miss(lookup, key, patience=0):
    with pytest.raises(NameNotReady):
        lookup.get(key, patience)


@pytest.mark.parametrize("failure", [{}, OSError("no answer"), ValueError("a bug")])
def test_a_key_that_got_no_answer_is_looked_up_again(new_lookup, answers, failure):
    lookup = new_lookup()
    answers.put(failure)
    miss(lookup, 1, PATIENCE)
    answers.put({1: "one"})
    assert lookup.get(1, PATIENCE) == "one"


def test_a_correction_beats_an_answer_on_its_way_and_makes_no_key_wait_again(new_lookup, answers):
    lookup = new_lookup(keep=PATIENCE)
    miss(lookup, 1)
    lookup.correct({1: "second", 2: "never asked for"})
    answers.put({1: "first"})
    lookup.search.result(PATIENCE)
    assert lookup.get(1) == "second"
    lookup.correct({1: "third"})
    assert lookup.get(1) == "third"
    answers.put({2: "two"})
    assert lookup.get(2, PATIENCE) == "two"


def test_an_answer_that_is_not_kept_never_reaches_a_later_caller(new_lookup, answers):
    lookup = new_lookup(keep=0)
    miss(lookup, 1, patience=0.01)
    answers.put({1: "too late"})
    lookup.search.result(PATIENCE)
    for name in ("before an exec", "after it"):
        answers.put({1: name})
        assert lookup.get(1, PATIENCE) == name


def test_a_user_who_is_added_renamed_or_removed_is_followed(monkeypatch):
    users = {}
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_name=users[uid]))
    monkeypatch.setattr(host_names, "_KEEP_NAMES", 0.05)
    names = host_names.HostNames(Clock())
    assert names.user(1234) is None
    users[1234] = "ada"
    wait_for(lambda: names.user(1234) == "ada")
    users[1234] = "grace"
    wait_for(lambda: names.user(1234) == "grace")
    users.clear()
    wait_for(lambda: names.user(1234) is None)
    names.close(PATIENCE)


def test_the_loop_gets_stacks_and_cgroups_at_its_second_try():
    names, gone_cgroup = host_names.HostNames(Clock()), 1 << 60
    names.kernel_symbols = AddressTable(
        b"ffffffff81000000 T first\nffffffff81000100 T second\nffffffff81000200 T end\n"
    )
    stack = struct.pack("=3Q", 0xFFFFFFFF81000100, 0xFFFFFFFF81000100, 0)
    with pytest.raises(NameNotReady):
        names.without_waiting.kernel_stack(stack)
    with pytest.raises(NameNotReady):
        names.without_waiting.cgroup(gone_cgroup)
    assert not concurrent.futures.wait(names.searches(), PATIENCE).not_done
    assert names.without_waiting.kernel_stack(stack) == ["second", "first"]
    assert names.without_waiting.cgroup(gone_cgroup) is names.cgroup(gone_cgroup + 1) is None
    names.close(PATIENCE)


def test_a_shared_reading_of_kallsyms_serves_only_while_the_modules_are_the_same(tmp_path, monkeypatch):
    """The files change behind the reader's back here, which shows which reading it has used."""
    monkeypatch.setattr(host_names, "Path", lambda path: tmp_path / path.removeprefix("/proc/"))

    def load(module, function):
        (tmp_path / "modules").write_text(f"{module} 4096 0 - Live 0xffffffffc0000000\n")
        (tmp_path / "kallsyms").write_text(f"ffffffff81000000 T {function}\n")

    def name_after(module):
        names = host_names.HostNames(Clock())
        load("first", "early")
        with names.sharing_kallsyms():
            names.read_kallsyms()
            load(module, "late")
            return names.read_symbols().function(0xFFFFFFFF81000000).name

    assert (name_after("first"), name_after("second")) == ("early", "late")
