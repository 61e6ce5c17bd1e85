"""A probe follows the file that runs: through snapshots, overlays, chroots, renames and rewrites."""

import contextlib
import os
import shutil
import sys

import pytest

from perfbpfd.host import binaries, task_records
from tests.support.daemon import sh, wait_for
from tests.support.following import catch_up, gaps, go_on, hits, hooks, wait_for_hooks
from tests.support.workloads import build, paused, run

CALLS = 'calls: {uprobe: "TARGET:call"}'
OVERLAY = "mount -t overlay -o lowerdir=image,upperdir=upper{0},workdir=work{0},metacopy={1} overlay app"
# Gives a container its own copy of the program, at the same path.
OWN_COPY = "mkdir -p spare; mount -t tmpfs none spare; cp app/lives spare; mount --bind spare app"


@pytest.fixture
def target(tmp_path):
    """In a folder of its own, which a container can mount over. It needs no library, so it runs in any root."""
    (tmp_path / "app").mkdir()
    return shutil.copy(build("lives", options=["-static"]), tmp_path / "app" / "lives")


@pytest.fixture
def container(tmp_path):
    """The command that runs a script in a mount namespace of its own."""
    return lambda script: ("unshare", "--mount", "sh", "-ec", f"cd {tmp_path}; {script}")


@pytest.fixture
def overlay(tmp_path, target):
    """The command that mounts an overlay with the program in its lower layer."""
    shutil.copytree(target.parent, tmp_path / "image")

    def mount(name, metacopy="off"):
        return f"mkdir upper{name} work{name}; {OVERLAY.format(name, metacopy)}"

    return mount


def replace(target):
    os.replace(shutil.copy(build("lives", options=["-static"]), f"{target}.new"), target)


def test_snapshots_are_separate_files(engine, configure, target, container, tmp_path):
    sh(f"cd {tmp_path} && truncate -s 120M pool.img && mkfs.btrfs -q pool.img && mkdir pool")
    prepare = "mount -o loop pool.img pool; btrfs -q subvolume create pool/image; cp app/lives pool/image"
    snapshots = "for each in a b c d; do btrfs -q subvolume snapshot pool/image pool/$each; done"
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(paused(*container(f"{prepare}; {snapshots}; echo waiting; read line || true")))

        def from_snapshot(name, steps):
            inside = container(f"mount --bind pool/{name} app; exec app/lives {steps}")
            return "nsenter", "--mount", "--target", str(host.pid), *inside

        running = [stack.enter_context(paused(*from_snapshot(name, "wait count 100 wait"))) for name in "abc"]
        engine.apply(configure(CALLS))
        for each in running:
            go_on(each)
        assert (hits(engine), gaps(engine)) == (300, {})
        engine._worker.submit(lambda: run(*from_snapshot("d", "count 1"))).result()
        wait_for(lambda: gaps(engine) == {"late": 1})


@pytest.mark.parametrize("metacopy", ["on", "off"])
def test_a_chmod_in_one_of_two_overlays_leaves_each_call_counted_once(engine, configure, container, overlay, metacopy):
    program = "exec app/lives wait count 100"
    with (
        paused(*container(f"{overlay(1, metacopy)}; {program}")),
        paused(*container(f"{overlay(2, metacopy)}; chmod 700 app/lives; {program}")),
    ):
        engine.apply(configure(CALLS))
        assert len(hooks(engine)) == (2 if metacopy == "on" else 3)
    assert (hits(engine), gaps(engine)) == (200, {})


def test_a_copy_up_keeps_the_lower_file_hooked_also_over_a_restart(
    new_engine, keeper, configure, target, container, overlay
):
    with paused(*container(f"{overlay(1)}; echo waiting; read line || true")) as shell:
        inside = "nsenter", "--mount", "--target", str(shell.pid)
        with paused(*inside, target, "wait", "count", 100, "wait", "count", 1) as old:
            with new_engine(store=keeper.store()) as engine:
                engine.apply(configure(CALLS))
                run(*inside, "chown", 1000, target)
                wait_for_hooks(engine, 3)
                run(*inside, target, "count", 20)
            engine = new_engine(store=keeper.store())
            engine.apply(configure(CALLS))
            go_on(old)
            assert (hits(engine), gaps(engine)) == (120, {})
            # New hooks cannot go into a file that cannot be opened.
            engine.apply(configure(CALLS.replace("}", ", labels: [comm]}")))
            assert gaps(engine) == {"skipped": 1}
        with engine:
            wait_for(lambda: not engine.snapshot().probes[0].warnings)


def test_a_chroot_has_its_own_file(engine, configure, target, tmp_path):
    jailed = tmp_path / "jail" / target.relative_to("/")
    jailed.parent.mkdir(parents=True)
    # Under its own root, the path is a link.
    shutil.copy(target, tmp_path / "jail" / "real")
    jailed.symlink_to("/real")
    engine.apply(configure(CALLS))
    with paused("chroot", tmp_path / "jail", target, "wait", "count", 100):
        wait_for_hooks(engine, 2)
    wait_for_hooks(engine, 1)
    assert (hits(engine), gaps(engine)) == (100, {"late": 1})


def test_a_renamed_file_stays_hooked_while_it_runs_also_over_a_restart(new_engine, keeper, configure, target):
    with paused(target, "wait", "count", 100, "wait", "count", 10) as old:
        with new_engine(store=keeper.store()) as engine:
            engine.apply(configure(CALLS))
            os.rename(target, f"{target}.old")
            catch_up(engine)
            go_on(old)
            replace(target)
            wait_for_hooks(engine, 2)
        engine = new_engine(store=keeper.store())
        # New maps take new hooks.
        engine.apply(configure(CALLS.replace("}", ", multi_links: false}")))
        run(target, "count", 1)
    with engine:
        wait_for_hooks(engine, 1)
        assert (hits(engine), gaps(engine)) == (111, {})


def test_a_new_file_is_a_gap_only_if_it_ran_before_it_was_hooked(engine, configure, target):
    engine.apply(configure(CALLS))
    first = hooks(engine)
    replace(target)
    wait_for(lambda: hooks(engine) not in (first, []))
    run(target, "count", 5)
    catch_up(engine)
    assert (hits(engine), gaps(engine)) == (5, {})

    def while_the_worker_is_busy():
        for _ in range(2):
            replace(target)
            run(target, "count", 7)
        replace(target)

    engine._worker.submit(while_the_worker_is_busy).result()
    catch_up(engine)
    assert (hits(engine), list(gaps(engine))) == (5, ["late"])


def test_a_container_is_hooked_before_it_runs_the_file_or_else_is_a_gap(engine, configure, container):
    engine.apply(configure(CALLS))
    with paused(*container(f"{OWN_COPY}; echo waiting; head -n 1; app/lives count 5")):
        wait_for_hooks(engine, 2)
    wait_for_hooks(engine, 1)
    run(*container("app/lives count 2"))
    catch_up(engine)
    assert (hits(engine), gaps(engine)) == (7, {})
    engine._worker.submit(lambda: run(*container(f"{OWN_COPY}; app/lives count 100"))).result()
    catch_up(engine)
    assert (hits(engine), gaps(engine)) == (7, {"late": 1})


def test_the_last_run_in_a_container_is_no_gap_though_its_end_is_seen_first(engine, configure, container):
    with paused(*container(f"{OWN_COPY}; echo waiting; read line; app/lives count 5")) as shell:
        engine.apply(configure(CALLS))
        catch_up(engine)

        def look_when_the_container_has_ended():
            shell.communicate("\n")
            engine._follower._binaries._look()

        engine._worker.submit(look_when_the_container_has_ended).result()
    wait_for_hooks(engine, 1)
    catch_up(engine)
    assert (hits(engine), gaps(engine)) == (5, {})


def test_the_records_tell_the_mount_namespace_that_proc_does(own_cgroup, target, container):
    with (
        contextlib.closing(task_records.TaskRings(task_records.EVERYTHING, 1 << 16, str(own_cgroup))) as rings,
        paused(*container(f"exec {target} wait")) as process,
    ):
        entries = [it for it in rings.read()[0] if isinstance(it, task_records.Entered) and it.pid == process.pid]
        assert [it.namespace for it in entries] == [binaries.root_of(task).namespace for task in ("self", process.pid)]


def test_a_32_bit_library_is_a_gap_once_a_process_runs_it(engine, configure, target, container, tmp_path):
    (tmp_path / "narrow").write_bytes(b"\x7fELF\x01" + target.read_bytes()[5:])
    usual, narrow = "/usr/local/lib/liblives.so.1", "/usr/local/lib32/liblives.so.1"
    install = f"mount -t tmpfs none /usr/local; install -D {target} {usual}; install -D narrow {narrow}"
    map_as_code = (
        f"import mmap, os; code = mmap.mmap(os.open('{narrow}', 0), 0, mmap.MAP_PRIVATE, 5); input('waiting\\n')"
    )
    script = f'{install}; echo waiting; read line; {usual} count 5; {sys.executable} -c "{map_as_code}"; {usual} wait'
    with paused(*container(script)) as shell:
        engine.apply(configure('calls: {uprobe: "liblives:call"}'))
        assert gaps(engine) == {}
        go_on(shell)
        wait_for(lambda: "skipped" in gaps(engine))
        assert hits(engine) == 5
        go_on(shell)


def test_a_touch_or_a_chmod_changes_nothing(engine, configure, target):
    engine.apply(configure(CALLS))
    before = hooks(engine)
    with paused(target, "wait", "count", 5):
        for command in ("touch", "touch -m -d 2001-01-01", "chmod 700", "chown 1000"):
            sh(f"{command} {target}")
            catch_up(engine)
    assert (hooks(engine), hits(engine), gaps(engine)) == (before, 5, {})


@pytest.mark.parametrize("has_restart", [False, True])
def test_a_file_that_is_rewritten_in_place_loses_its_old_breakpoints(
    new_engine, keeper, configure, target, has_restart
):
    config = configure('calls: {uprobe: ["TARGET:call", "TARGET:main"]}')
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(new_engine(store=keeper.store()))
        engine.apply(config)
        before, number = hooks(engine), target.stat().st_ino
        if has_restart:
            engine.close()
        shutil.copyfile(build("target"), target)
        if has_restart:
            engine = stack.enter_context(new_engine(store=keeper.store()))
            engine.apply(config)
        catch_up(engine)
        assert target.stat().st_ino == number and set(before).isdisjoint(hooks(engine))
        run(target, "count", 5)
        assert (hits(engine), gaps(engine)) == (6, {"restart": 1} if has_restart else {})


def test_code_that_a_process_has_moved_is_a_gap(engine, configure, target):
    probes = 'calls: {uprobe: "TARGET:FUNCTION"}'
    with paused(target, "move", "wait"):
        engine.apply(configure(probes.replace("FUNCTION", "cold")))
        assert gaps(engine) == {}
        engine.apply(configure(CALLS))
        assert gaps(engine) == {"moved": 1}
    # This one has gone before anybody could look. It makes no call, since it has copied the breakpoint.
    run(target, "move")
    wait_for(lambda: gaps(engine) == {"moved": 2})


def test_a_library_that_is_written_again_as_it_was_gets_its_breakpoints_back(engine, configure, tmp_path):
    library, source = tmp_path / "leaf.so", "int call(int n) { return n + 1; }"
    sh(f"echo '{source}' | gcc -O1 -shared -nostdlib -xc - -o {library}")
    script = f"import ctypes; call = ctypes.CDLL('{library}').call; print('waiting', flush=True); "
    with paused(sys.executable, "-c", script + "import os; os.read(0, 1); call(1); os._exit(0)"):
        engine.apply(configure(f'calls: {{uprobe: "{library}:call"}}'))
        engine._worker.submit(lambda: library.write_bytes(library.read_bytes())).result()
        catch_up(engine)
    assert (hits(engine), gaps(engine)) == (1, {"late": 1})


def test_without_cap_sys_ptrace_there_is_a_gap_and_a_replaced_file_stays_hooked(start, target):
    daemon = start(CALLS, prefix=["setpriv", "--bounding-set", "-sys_ptrace"])
    with paused(target, "wait", "count", 5):
        replace(target)
        daemon.cli("reload")
        run(target, "count", 2)
    metrics = daemon.scrape()
    assert (metrics.value("calls_total"), metrics.value("probe_gaps_total", reason="skipped")) == (7, 1)
    assert "for lack of CAP_SYS_PTRACE" in daemon.log
