"""A failure or a crash at each step of a start, an adoption and a reload. The next try must have every total."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import shutil
from unittest import mock

import pytest

from perfbpfd import FailedAfterChange, HostError, ProbeError
from perfbpfd.compiling.loaders.attachment import Attachment
from perfbpfd.host.elf.client import Reader
from perfbpfd.kernel import bpf
from tests.support.faults import failing_at
from tests.support.releases import release
from tests.support.workloads import run

PROBE = 'calls: {{uprobe: "TARGET:call", filter: arg0 < {}, labels: [arg0], events: [arg0], max_series: {}}}'.format
CRASHED = 9
# Each scenario takes more steps than this, unless the faults no longer reach it.
FEWEST_STEPS = 15


@pytest.fixture
def configs(configure):
    """Two configurations of one probe. From one to the other, its totals move to other maps and hooks."""
    return [configure(probe).replace("stdout", "/dev/null") for probe in (PROBE(3, 10), PROBE(4, 500))]


class Calls:
    """Makes calls, and compares the Engine's totals with their number."""

    def __init__(self, target):
        self._target = target
        self.rounds = 0

    def make(self):
        run(self._target, "count", 3, "one", 9)
        self.rounds += 1

    def check(self, engine, where):
        snapshot = engine.snapshot()
        [probe] = snapshot.probes
        assert probe.state == "attached", (where, probe.cause)
        assert [snapshot.value("perfbpfd_calls_total", arg0=n) for n in range(3)] == [self.rounds] * 3, where
        assert (probe.books["hits"], probe.books["filtered"]) == (4 * self.rounds, self.rounds), where
        assert probe.books["events_delivered"] + probe.books["events_lost"] == 3 * self.rounds, where

    def check_that_it_counts(self, engine, where):
        self.check(engine, where)
        self.make()
        self.check(engine, where)

    def check_whole_or_absent(self, engine, where):
        for probe in engine.snapshot().probes:
            assert probe.books.get("hits") in (None, 4 * self.rounds), where


@pytest.fixture
def calls(target):
    return Calls(target)


@pytest.fixture(autouse=True)
def no_internal_error(caplog):
    yield
    assert [record.exc_text for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture
def known_replies():
    """Within this, the ELF reader gets each question only once in a test, since starting it takes long.

    The tests that do without it have the failures of reading a binary: at a start, an adoption and a reload.
    """
    replies, real_reply = {}, Reader._reply

    def reply(reader, copy, *question):
        key = copy.identity, *question
        replies[key] = replies.get(key) or real_reply(reader, copy, *question)
        return replies[key]

    return lambda: mock.patch.object(Reader, "_reply", reply)


@pytest.fixture
def restart(new_engine, keeper, known_replies):
    """Starts an Engine with no fault on the stored state."""

    @contextlib.contextmanager
    def with_config(config):
        with known_replies(), new_engine(store=keeper.store()) as engine:
            engine.apply(config)
            yield engine

    return with_config


def apply_with_failure(engine, config, step):
    """The step that failed, for a message; None if there are not so many."""
    with failing_at(step) as failed, contextlib.suppress(ProbeError, HostError):
        engine.apply(config)
    assert failed or step > FEWEST_STEPS
    return f"after a failure at step {step}, {failed[0]}" if failed else None


def test_start(new_engine, keeper, restart, configs, calls):
    for step in itertools.count():
        calls.rounds = 0
        with new_engine(store=keeper.store()) as engine:
            if not (where := apply_with_failure(engine, configs[0], step)):
                break
            engine.apply(configs[0])
            calls.check_that_it_counts(engine, where)
        calls.make()
        with restart(configs[0]) as engine:
            calls.check(engine, where)
        keeper.empty()


@pytest.mark.parametrize(("layouts", "retry"), [(1, "reload"), (2, "restart")])
def test_adoption(new_engine, keeper, restart, known_replies, configs, calls, layouts, retry):
    reading = known_replies if retry == "restart" else contextlib.nullcontext
    with new_engine(store=keeper.store()) as engine:
        engine.apply(configs[-1 % layouts])
        calls.check_that_it_counts(engine, "at first")
    for step in itertools.count():
        config = configs[step % layouts]
        calls.make()
        with reading(), new_engine(store=keeper.store()) as engine:
            if not (where := apply_with_failure(engine, config, step)):
                break
            calls.check_whole_or_absent(engine, where)
            if retry == "reload":
                engine.apply(config)
                calls.check_that_it_counts(engine, where)
        with restart(config) as engine:
            calls.check_that_it_counts(engine, where)


def test_adoption_from_the_first_release(new_engine, keeper, restart, known_replies, configs, calls):
    def is_converted():
        keeper.catch_up()
        return any(".2-" in name for name in keeper.named("journal"))

    for step in itertools.count():
        if keeper.stored and not is_converted():
            calls.make()
        else:
            keeper.empty()
            calls.rounds = 0
            with keeper.start(configs[0], tree=release()):
                calls.make()
        with known_replies(), new_engine(store=keeper.store()) as engine:
            if not (where := apply_with_failure(engine, configs[0], step)):
                break
            calls.check_whole_or_absent(engine, where)
        if is_converted():
            with restart(configs[0]) as engine:
                calls.check_that_it_counts(engine, where)


def test_reload(new_engine, keeper, configs, calls):
    with new_engine(store=keeper.store()) as engine:
        engine.apply(configs[1])
        for step in itertools.count():
            calls.make()
            if not (where := apply_with_failure(engine, configs[step % 2], step)):
                break
            calls.check_whole_or_absent(engine, where)
            engine.apply(configs[step % 2])
            calls.check_that_it_counts(engine, where)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(configs[0])
        calls.check_that_it_counts(engine, "after a restart")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_crash_while_totals_are_adopted_and_moved(new_engine, keeper, restart, known_replies, configs, calls):
    def crash(store, config, step):
        with known_replies(), failing_at(step, lambda: os._exit(CRASHED)):
            new_engine(store=store).apply(config)

    with new_engine(store=keeper.store()) as engine:
        engine.apply(configs[1])
    for step in itertools.count():
        calls.make()
        with contextlib.closing(keeper.store()) as store:
            child = multiprocessing.get_context("fork").Process(target=crash, args=(store, configs[step % 2], step))
            child.start()
            child.join()
        if child.exitcode != CRASHED:
            break
        # One set of hooks or the other is switched on at every step, so these count too.
        calls.make()
        with restart(configs[step % 2]) as engine:
            calls.check_that_it_counts(engine, f"after a crash at step {step}")
    assert (child.exitcode, step > FEWEST_STEPS) == (0, True)


def test_a_shortage_never_costs_a_running_probe_its_hooks(new_engine, configs, calls):
    with new_engine() as engine:
        engine.apply(configs[0])
        with mock.patch.object(bpf.Map, "create", side_effect=OSError(errno.ENOMEM, "no memory")):
            with pytest.raises(ProbeError, match="ENOMEM") as refusal:
                engine.apply(configs[1])
            assert not isinstance(refusal.value, FailedAfterChange)
        calls.check_that_it_counts(engine, "after a shortage")


def test_a_shortage_at_a_new_site_leaves_the_others_attached(engine, configure, target):
    other = f"{target}.other"
    shutil.copy(target, other)
    config = configure(f'calls: {{uprobe: ["TARGET:call", "{other}:call"], required: true}}')
    engine.apply(config)
    # The hook in the replaced file is stale, so the next plan has a new site.
    with mock.patch.object(Attachment, "open", side_effect=OSError(errno.EMFILE, "too many open files")):
        os.rename(shutil.copy(target, f"{target}.new"), other)
        with pytest.raises(FailedAfterChange):
            engine.apply(config)
        run(target, "count", 3)
        [probe] = engine.snapshot().probes
        assert (probe.state, probe.books["hits"]) == ("attached", 3)
        assert "without some of its sites" in probe.warnings[-1]
    engine.apply(config)
    run(other, "count", 4)
    [probe] = engine.snapshot().probes
    assert (probe.books["hits"], probe.warnings) == (7, ())
