"""`outstanding`: gauges and stacks of what has begun and not ended, against what the program knows that it holds."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from perfbpfd.compiling.compiler.description import MapId
from tests.support.daemon import get, wait_for
from tests.support.holder import holding
from tests.support.profiles import among, folded, weights_by_names
from tests.support.workloads import build

BLOCKS = """
blocks:
  uretprobe: TARGET:take
  outstanding:
    value: arg1
    unit: bytes
    key: [pid, retval]
    until: {uprobe: "TARGET:give", key: [pid, arg0]}
"""
WITH_STACKS = BLOCKS + "  profile: [user]\n"
CALLERS = ("first", "second", "[lost]", "[overflow]")


@pytest.fixture
def target(tmp_path):
    return shutil.copy(build("holder"), tmp_path / "holder")


@pytest.fixture
def process(target):
    with holding(target) as running:
        yield running


def with_room(items):
    return WITH_STACKS.replace("unit: bytes", f"unit: bytes\n    max_pending: {items}")


def held(metrics, **labels):
    return metrics.value("blocks_outstanding", **labels), metrics.value("blocks_outstanding_bytes", **labels)


def by_caller(profile):
    return among(weights_by_names(profile), *CALLERS)


def items_in_kernel(engine):
    [part] = [part for part in engine.views()[0].parts if MapId.ITEMS in part.maps]
    return sum(1 for _ in part.around.maps[MapId.ITEMS].items())


def test_gauges_and_stacks_are_what_has_not_been_given_back(engine, configure, scrape, process):
    engine.apply(configure(WITH_STACKS))
    assert held(scrape()) == (0, 0)
    process.do("first", 1, 1000, 500), process.do("second", 1001, 1 << 33, 300), process.do("give", 1001, 298)
    process.do("give", 1, 100), process.do("give", 9999), process.do("give_elsewhere", 101)

    metrics = scrape()
    assert held(metrics) == (401, 399_000 + (2 << 33))
    assert by_caller(engine.profile("blocks")) == {"first": 399_000, "second": 2 << 33}
    assert metrics.books("blocks") == {"hits": 800, "recorded": 800}
    assert metrics.value("probe_unmatched_ends_total") == 1
    assert engine.snapshot().probes[0].verdict == "complete"

    process.do("second", 102, 7)
    assert held(scrape()) == (401, 398_007 + (2 << 33))
    assert scrape().value("probe_replaced_total") == 1


def test_threads_that_take_and_give_at_once_leave_exactly_their_rest(engine, configure, as_time_passes, process):
    engine.apply(configure(WITH_STACKS))
    churning = threading.Thread(target=process.do, args=["churn"])
    churning.start()
    as_time_passes(lambda _: not churning.is_alive(), step=11)
    metrics = as_time_passes(lambda now: now.books("blocks")["hits"] == 12_000, step=11)
    assert held(metrics) == (120, 960)
    assert by_caller(engine.profile("blocks")) == {"first": 960}


@pytest.mark.parametrize("ending", ["exit", "exec", "exec_in_thread"])
def test_what_a_process_holds_goes_with_it(engine, configure, scrape, as_time_passes, target, process, ending):
    engine.apply(configure(WITH_STACKS + "  labels: [pid]"))
    with holding(target) as other:
        process.do("first", 1, 10, 5), other.do("second", 1, 100, 70)
        process.do("child_gives", 1)
        assert scrape().by("blocks_outstanding_bytes", "pid") == {str(process.pid): 50, str(other.pid): 7000}
        assert scrape().value("probe_unmatched_ends_total") == 1
        if ending == "exit":
            other.end()
        else:
            other.do(ending), other.do("first", 1, 3)
        left = 0 if ending == "exit" else 3
        assert held(scrape()) == (5 + bool(left), 50 + left)
        assert by_caller(engine.profile("blocks")) == {"first": 50 + left}
        assert held(as_time_passes(lambda _: items_in_kernel(engine) == 5 + bool(left), step=11))[1] == 50 + left


def test_labels_filters_and_other_measures(engine, configure, scrape, process):
    probe = """
    blocks:
      uprobe: TARGET:take
      filter: arg1 >= 10
      labels: {size: {value: arg1, map: {10..99: small}, default: large}}
      max_series: 2
      metrics:
        taken: {sum: {value: arg1, unit: bytes}}
        "":
          outstanding: {value: arg1, unit: bytes, key: arg0, until: {uprobe: "TARGET:give", when: arg0 != 2}}
          labels: {odd: arg0 & 1}
    """
    engine.apply(configure(probe))
    process.do("first", 1, 20, 4), process.do("first", 10, 5), process.do("give", 1, 2)
    assert scrape().by("blocks_outstanding_bytes", "size", "odd") == {("small", "0"): 40, ("small", "1"): 20}
    process.do("first", 20, 500)
    metrics = scrape()
    assert metrics.by("blocks_outstanding", "size") == {"small": 3, "__overflow__": 1}
    assert metrics.by("blocks_taken_bytes_total", "size") == {"small": 80, "large": 500}
    assert metrics.books("blocks") == {"hits": 6, "recorded": 5, "filtered": 1}
    process.do("give", 3), process.do("give", 20), process.do("first", 30, 600)
    assert scrape().by("blocks_outstanding_bytes", "size", "odd") == {("small", "0"): 40, ("large", "0"): 600}


def test_a_full_table_is_booked(engine, configure, scrape, process):
    engine.apply(configure(with_room(50)))
    process.do("first", 1, 2, 80)
    assert held(scrape()) == (50, 100)
    assert scrape().books("blocks") == {"hits": 80, "recorded": 50, "pending_full": 30}
    assert engine.snapshot().probes[0].verdict == "hits lost to pending_full: 30"
    assert by_caller(engine.profile("blocks")) == {"first": 100}
    process.do("give", 1, 80)
    assert held(scrape()) == (0, 0)


def test_sampled_stacks_add_up_and_events_have_theirs(start, process):
    daemon = start(WITH_STACKS + "  sample: 10\n  events: {stack: ustack}")
    process.do("first", 1, 10, 1000), process.do("give", 1, 500)
    assert held(daemon.scrape()) == (500, 5000)
    assert among(folded(daemon, "blocks"), *CALLERS) == {"first": 5000}
    assert {tuple(event["stack"][:2]) for event in daemon.events("blocks", 100)} == {("take", "first")}


def test_older_leaves_out_what_is_young(start, process):
    daemon = start(WITH_STACKS + "calls: {uprobe: TARGET:give, profile: user}")
    process.do("first", 1, 10, 3)
    wait_for(lambda: folded(daemon, "blocks", "&older=2s"))
    process.do("first", 10, 1), process.do("second", 11, 100)
    assert among(folded(daemon, "blocks", "&older=2s"), *CALLERS) == {"first": 30}
    assert among(folded(daemon, "blocks"), *CALLERS) == {"first": 31, "second": 100}
    assert folded(daemon, "blocks", "&older=1h") == {}
    assert daemon.cli("profile", "blocks", "--older", "1h").stderr == "blocks: no hits\n"
    for path in ("blocks?older=soon", "blocks?older=-1", "calls?older=1s"):
        assert get(daemon.port, f"/profile/{path}").status == 400


def test_it_outlasts_reloads_while_the_program_works(engine, configure, scrape, process):
    engine.apply(configure(WITH_STACKS))
    process.do("second", 1, 10, 100_000)
    given = 0
    for changed in (WITH_STACKS + "  ring_pages: 8", with_room(200_000), with_room(150_000)):
        with ThreadPoolExecutor() as pool:
            reload = pool.submit(engine.apply, configure(changed))
            while not reload.done():
                process.do("give", given + 1, 2)
                given += 2
                wait([reload], 0.0002)
        reload.result()
        assert 0 < given < 100_000
        assert held(scrape()) == (100_000 - given, 10 * (100_000 - given))
        assert by_caller(engine.profile("blocks")) == {"second": 10 * (100_000 - given)}
    assert items_in_kernel(engine) == 100_000 - given
    assert engine.snapshot().probes[0].verdict == "complete"

    engine.apply(configure(with_room(100)))
    assert held(scrape())[0] == items_in_kernel(engine) == 100
    assert "at a reload" in engine.snapshot().probes[0].verdict


def test_it_outlasts_a_restart_and_sees_the_ends_meanwhile(configure, keeper, process):
    daemon = keeper.start(configure(WITH_STACKS))
    process.do("first", 1, 10, 100)
    assert held(daemon.scrape()) == (100, 1000)
    assert daemon.stop() == 0
    process.do("give", 1, 40), process.do("second", 200, 7)
    again = keeper.start(configure(WITH_STACKS + "  ring_pages: 8"))
    assert held(again.scrape()) == (61, 607)
    assert sum(folded(again, "blocks").values()) == 607
    process.do("give", 41, 60)
    assert held(again.scrape()) == (1, 7)
    assert again.scrape().value("probe_gaps_total") == 0


def test_what_loses_its_hooks_is_forgotten(engine, configure, scrape, as_time_passes, target, process):
    """Its ends would pass unseen, and it would look like a leak."""
    with holding(target) as other:
        engine.apply(configure(BLOCKS + f"  only: {{pid: {process.pid}}}"))
        process.do("first", 1, 10, 5)
        assert held(scrape()) == (5, 50)
        engine.apply(configure(BLOCKS + f"  only: {{pid: {other.pid}}}\n  max_rate: 100"))
        other.do("first", 1, 1, 3)
        assert held(scrape()) == (3, 3)

        def is_suspended(metrics):
            other.do("first", 10, 1, 500)
            return metrics.state("blocks")[0] == "suspended"

        as_time_passes(is_suspended, step=0.5)
        wait_for(lambda: held(scrape()) == (0, 0) and not items_in_kernel(engine))
