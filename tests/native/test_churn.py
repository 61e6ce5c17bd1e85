"""Staying bounded, and following binaries."""

import json
import os
import shutil
import signal
import subprocess

from perfbpfd.compiling.compiler.description import SlotState
from tests.support.arena import slot_states, slots_of
from tests.support.daemon import sh, wait_for
from tests.support.workloads import paused, run


def keys_in_the_kernel(engine):
    """How many slots are in use in the arena of the engine's one probe."""
    past_the_lanes = slot_states(engine)[slots_of(engine)[0].reserved :]
    return sum(state in (SlotState.LIVE, SlotState.SPLIT) for state in past_the_lanes)


def test_expiry_ends_overflow_and_slots_are_reused(engine, configure, target, scrape, as_time_passes):
    engine.apply(configure('busy: {uprobe: "TARGET:call", labels: [arg0], max_series: 4, expire: 1h}'))
    for first in (0, 1000):
        run(target, *(step for n in range(first, first + 100) for step in ("one", n)))
        assert set(scrape().by("busy_total", "arg0")) == {*map(str, range(first, first + 4)), "__overflow__"}
        as_time_passes(lambda _: keys_in_the_kernel(engine) == 0, step=600)
        # One more series that comes and goes: by then the retired slots have been offered again.
        run(target, "one", first + 500)
        as_time_passes(lambda metrics: metrics.value("probe_series") == 0, step=600)
    assert scrape().books("busy") == {"hits": 202, "recorded": 202}


def test_keys_of_dead_processes_are_freed_and_their_totals_stay(engine, configure, target, scrape, as_time_passes):
    engine.apply(configure('each: {uprobe: "TARGET:call", labels: [pid], latency: }'))
    with paused(target, "count", 2, "wait", "count", 1) as living:
        dead = [run(target, "pid", "count", 3).strip() for _ in range(5)]
        as_time_passes(lambda _: keys_in_the_kernel(engine) == 1, step=10)
    assert scrape().by("each_seconds_count", "pid") == dict.fromkeys([*dead, str(living.pid)], 3)


def test_a_hot_probe_is_suspended_and_tried_again(engine, configure, target, scrape, as_time_passes, caplog):
    engine.apply(configure('hot: {uprobe: "TARGET:call", max_rate: 100}'))
    with paused(target, "steady", 0):
        suspended = as_time_passes(lambda metrics: metrics.state("hot") == ("suspended", "max_rate"), step=0.1)
    assert suspended.value("probe_up") == 0
    assert "over max_rate (100); trying again in 5 s" in caplog.text
    before = as_time_passes(lambda metrics: metrics.value("probe_up"), step=1).value("hot_total")
    run(target, "count", 10)
    assert scrape().value("hot_total") == before + 10 > suspended.value("hot_total") > 100


def test_a_uprobe_follows_an_upgrade_and_keeps_the_old_process(start, target):
    daemon = start('calls: {uprobe: "TARGET:call", labels: [comm]}')
    one_hook = len(daemon.descriptors())
    with paused(target, "name", "old", "count", 1, "wait", "count", 4):
        os.rename(shutil.copy(target, f"{target}.new"), target)
        wait_for(lambda: len(daemon.descriptors()) == one_hook + 2)
        daemon.cli("reload")  # returns after the work in progress
        run(target, "name", "new", "count", 7)
    assert daemon.scrape().by("calls_total", "comm") == {"old": 5, "new": 7}


def test_a_uprobe_reaches_other_mount_namespaces_and_counts_once(start, target, tmp_path):
    other = shutil.copy(target, tmp_path / "other")
    own_copy = f"mount --bind {other} {target} && exec {target} name own_copy wait count 3"
    with (
        paused(shutil.which("unshare"), "-m", "sh", "-c", own_copy),
        paused("unshare", "-m", target, "name", "same", "wait", "count", 2),
    ):
        daemon = start('calls: {uprobe: "TARGET:call", labels: [comm]}')
    assert daemon.scrape().by("calls_total", "comm") == {"own_copy": 3, "same": 2}


def test_one_file_seen_through_two_overlays_is_probed_once(start, target, tmp_path):
    for name in ("lower", "empty", "view"):
        (tmp_path / name).mkdir()
    shutil.copy(target, tmp_path / "lower")
    script = f"mount -t overlay -o lowerdir=lower:empty overlay view && exec {tmp_path}/view/target wait count 3"
    command = ("unshare", "-m", "sh", "-c", f"cd {tmp_path} && {script}")
    with paused(*command), paused(*command):
        daemon = start(f'calls: {{uprobe: "{tmp_path}/view/target:call"}}')
    assert daemon.scrape().value("calls_total") == 6


def test_ifname_follows_a_rename_even_after_notices_were_dropped(start, target):
    daemon = start('on: {uprobe: "TARGET:call", labels: [ifname(arg0)]}', prefix=["unshare", "-n"])
    inside = ["nsenter", "-n", "-t", str(daemon.process.pid)]

    def rename(*names):
        commands = "".join(f"link set if1 name {name}\n" for name in names)
        subprocess.run([*inside, "ip", "-batch", "-"], input=commands, text=True, check=True)

    def labels():
        run(target, "one", 1)
        [probe] = json.loads(daemon.cli("status", "--json").stdout)["probes"]
        return {series["labels"]["ifname"] for series in probe["metrics"][0]["top"]}

    assert labels() == {"lo"}
    rename("home")
    wait_for(lambda: labels() == {"lo", "home"})

    daemon.process.send_signal(signal.SIGSTOP)
    rename(*["there", "back"] * 1000, "last")
    sockets = [line.split() for line in sh(f"cat /proc/{daemon.process.pid}/net/netlink").splitlines()]
    daemon.process.send_signal(signal.SIGCONT)
    assert any(int(each[sockets[0].index("Drops")]) for each in sockets[1:])
    wait_for(lambda: "last" in labels())
    rename("later")
    wait_for(lambda: "later" in labels())


def test_needs_beyond_the_limits_fail_one_probe_with_the_remedy(start):
    limits = ["setpriv", "--bounding-set", "-ipc_lock", "prlimit", "--nofile=140", "--memlock=0"]
    daemon = start(
        """
        small: {uprobe: "TARGET:call"}
        wide: {uretprobe: "TARGET:*", multi_links: false}
        roomy: {uprobe: "TARGET:call", events: [pid], ring_pages: 4096}
    """,
        prefix=limits,
    )
    metrics = daemon.scrape()
    assert metrics.state("wide") == metrics.state("roomy") == ("failed", "resources")
    assert ("LimitNOFILE=" in daemon.log, "LimitMEMLOCK=" in daemon.log) == (True, True)
    assert metrics.value("probe_map_bytes", probe="small") > 0
