"""Hooks for single processes: under `only`, and in programs that must have started before they get a breakpoint."""

import contextlib
import shutil
from unittest import mock

import psutil
import pytest

from perfbpfd.host import processes, scope_watch
from perfbpfd.host.facts import Facts
from perfbpfd.host.processes import Scope
from perfbpfd.host.reading import names_in
from perfbpfd.host.scope_watch import ScopeWatch
from perfbpfd.host.task_records import TaskRings
from perfbpfd.running.engine import binary_hooks, scope
from tests.support.daemon import PATIENCE, wait_for
from tests.support.following import catch_up, gaps, go_on, hits, hooks, wait_for_hooks
from tests.support.workloads import build, paused, run

CALLS = 'calls: {uprobe: "TARGET:call"}'


@pytest.fixture
def target(tmp_path):
    return shutil.copy(build("lives"), tmp_path / "lives")


@pytest.fixture
def cgroup(own_cgroup):
    """A folder that is not there yet."""
    yield (folder := own_cgroup / "job.service")
    with contextlib.suppress(FileNotFoundError):
        folder.rmdir()


@pytest.fixture
def only_the_cgroup(cgroup, configure):
    return configure(CALLS.replace("}", f", only: {{cgroup: {str(cgroup).removeprefix(Facts().cgroup_root)}}}}}"))


@pytest.fixture
def joined(cgroup, target):
    """The command that runs the program in the cgroup."""
    return lambda steps: ("sh", "-c", f"echo 0 > {cgroup}/cgroup.procs; exec {target} {steps}")


def threads(engine):
    return [name.thread for name in hooks(engine)]


def test_each_process_that_came_and_went_unhooked_is_a_gap(engine, only_the_cgroup, cgroup, joined, target):
    cgroup.mkdir()
    with paused(*joined("wait children 5 wait")) as parent:
        engine.apply(only_the_cgroup)
        run(target, "children", 3)
        catch_up(engine)
        assert gaps(engine) == {}
        engine._worker.submit(lambda: (go_on(parent), run(*joined("count 1")))).result()
        catch_up(engine)
        assert (hits(engine), gaps(engine)) == (0, {"late": 6})
    wait_for_hooks(engine, 0)
    assert gaps(engine) == {"late": 6}


def test_so_is_a_cgroup_that_came_and_went(engine, only_the_cgroup, cgroup, joined):
    engine.apply(only_the_cgroup)
    cgroup.mkdir()
    run(*joined("count 1"))
    cgroup.rmdir()
    wait_for(lambda: "late" in gaps(engine))


@pytest.mark.parametrize("has_rings", [True, False])
@pytest.mark.parametrize("goes", ["as its rings open", "as a look begins"])
def test_a_cgroup_never_takes_the_trace_of_a_process_with_it(cgroup, joined, goes, has_rings):
    def use_and_remove():
        run(*joined("count 1"))
        cgroup.rmdir()

    def open_rings(*arguments):
        if goes == "as its rings open":
            use_and_remove()
        if not has_rings:
            raise FileNotFoundError
        return TaskRings(*arguments)

    with contextlib.closing(ScopeWatch(Scope("cgroup", str(cgroup).removeprefix(Facts().cgroup_root)))) as watch:
        cgroup.mkdir()
        with mock.patch.object(scope_watch, "TaskRings", open_rings):
            watch.follow_cgroups()
        if goes == "as a look begins":
            assert not watch.has_missed_any
            with mock.patch.object(processes, "top_cgroups", lambda _: use_and_remove() or []):
                watch.follow_cgroups()
        assert watch.ended or watch.has_missed_any


def test_processes_past_the_limit_are_gaps_and_get_the_room_that_others_leave(engine, only_the_cgroup, cgroup, joined):
    cgroup.mkdir()
    with mock.patch.object(scope, "_MOST_HOOKS", 1), paused(*joined("wait")) as first:
        engine.apply(only_the_cgroup)
        with paused(*joined("wait count 5")) as second:
            wait_for(lambda: gaps(engine) == {"late": 1, "skipped": 1})
            first.stdin.write("\n")
            first.stdin.flush()
            wait_for(lambda: threads(engine) == [second.pid])
    assert hits(engine) == 5


@pytest.mark.parametrize("steps", ["hand_over wait wait", "wait hand_over wait", "thread wait hand_over exec wait"])
def test_a_process_is_counted_after_the_end_of_its_first_thread(engine, configure, target, steps):
    with paused(target, *steps.split(), "count", 100) as process:
        engine.apply(configure(CALLS.replace("}", f", only: {{pid: {process.pid}}}}}")))
        go_on(process)
        catch_up(engine)
        assert len(hooks(engine)) == 1
        assert list(gaps(engine)) == ([] if steps.startswith("hand_over") else ["late"])
    assert hits(engine) == 100


def test_a_process_is_alive_though_its_only_listed_thread_hands_over_to_a_new_one(target):
    with paused(target, "wait", "hand_over", "wait") as process:

        def list_and_then_hand_over(folder):
            names = names_in(folder)
            if len(names) == 1:
                go_on(process)
                wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
            return names

        with mock.patch.object(processes, "names_in", list_and_then_hand_over):
            assert processes.is_alive(process.pid)


def test_a_program_that_may_copy_its_code_is_hooked_once_it_has_a_thread(engine, configure, target):
    shutil.copy(build("lives", options=["-DLPSTUB"]), target)
    engine.apply(configure('calls: {uprobe: ["TARGET:call", "TARGET:cold"]}'))
    assert hooks(engine) == []
    # A copied breakpoint would kill it, in either of its runs.
    steps = "wait move count 1 thread wait count 10 exec move count 1 wait thread wait count 100"
    with paused(target, *steps.split()) as process:
        for hooks_after_step in (0, 2, 0):
            catch_up(engine)
            wait_for_hooks(engine, hooks_after_step)
            go_on(process)
        wait_for_hooks(engine, 2)
    wait_for_hooks(engine, 0)
    assert (hits(engine), gaps(engine)) == (110, {"late": 2, "moved": 1})
    run(target, "count", 1)
    wait_for(lambda: gaps(engine)["late"] == 3)


@pytest.mark.parametrize(("more_threads", "expected"), [("thread", (110, {})), ("", (10, {"late": 1}))])
def test_calls_after_its_workers_have_ended_are_counted_or_a_gap(engine, configure, target, more_threads, expected):
    shutil.copy(build("lives", options=["-DLPSTUB"]), target)
    with paused(target, *f"worker {more_threads} wait count 10 join count 100".split()):
        engine.apply(configure(CALLS))
    wait_for_hooks(engine, 0)
    assert (hits(engine), gaps(engine)) == expected


@pytest.mark.parametrize(("more_threads", "expected"), [("thread", 110), ("", 10)])
def test_the_hooks_of_a_new_process_wait_a_moment_for_the_thread_that_lasts(
    engine, configure, target, monkeypatch, more_threads, expected
):
    if more_threads:
        monkeypatch.setattr(binary_hooks, "LONGEST_START", PATIENCE)
    shutil.copy(build("lives", options=["-DLPSTUB"]), target)
    engine.apply(configure(CALLS))
    with paused(target, *f"worker wait {more_threads} wait count 10 join count 100".split()) as process:
        catch_up(engine)
        go_on(process)
        wait_for_hooks(engine, 1)
        # A look between the worker's end and that of its process would rightly count a second gap.
        engine._worker.submit(lambda: (print(file=process.stdin, flush=True), process.wait(PATIENCE))).result()
    wait_for_hooks(engine, 0)
    assert (hits(engine), gaps(engine)) == (expected, {"late": 1})


def test_a_worker_that_has_not_yet_run_is_not_taken_for_the_thread_that_lasts(engine, configure, target, monkeypatch):
    monkeypatch.setattr(binary_hooks, "LONGEST_START", PATIENCE)
    shutil.copy(build("lives", options=["-DLPSTUB"]), target)
    engine.apply(configure(CALLS))
    with paused(target, "unstarted", "wait", "join", "thread", "wait", "count", 10) as process:
        catch_up(engine)
        assert hooks(engine) == []
        go_on(process)
        wait_for_hooks(engine, 1)
    wait_for_hooks(engine, 0)
    assert (hits(engine), gaps(engine)) == (10, {"late": 1})


def test_a_process_that_a_reload_has_hooked_is_let_go_when_it_ends(engine, only_the_cgroup, cgroup, joined):
    cgroup.mkdir()
    engine.apply(only_the_cgroup)
    with paused(*joined("wait")):
        engine.apply(only_the_cgroup)
        assert not engine.snapshot().probes[0].warnings
    wait_for(lambda: any("no process" in warning for warning in engine.snapshot().probes[0].warnings))


def test_a_restart_keeps_the_hooks_and_is_a_gap_since_others_may_have_come(
    new_engine, keeper, only_the_cgroup, cgroup, joined
):
    cgroup.mkdir()
    with paused(*joined("wait count 5 wait")) as process:
        with new_engine(store=keeper.store()) as engine:
            engine.apply(only_the_cgroup)
        go_on(process)
        with new_engine(store=keeper.store()) as engine:
            engine.apply(only_the_cgroup)
            assert (hits(engine), gaps(engine)) == (5, {"restart": 1})
