"""Staying bounded, and following binaries."""

import json
import os
import shutil
import subprocess

from tests.support.daemon import sh, wait_for
from tests.support.workloads import paused, run


def keys_in_the_kernel(daemon):
    folder = f"/proc/{daemon.process.pid}/fdinfo"
    held = {int(line.split()[1]) for line in sh(f"cat {folder}/* 2>/dev/null | grep ^map_id").splitlines()}
    [keys] = (
        each["id"] for each in json.loads(sh("bpftool -j map")) if each["id"] in held and each["name"] == "pb_keys"
    )
    return len(json.loads(sh(f"bpftool -j map dump id {keys}")))


def test_expiry_ends_overflow_and_slots_are_reused(start, target):
    daemon = start('busy: {uprobe: "TARGET:call", labels: [arg0], max_series: 4, expire: 2s}')
    for first in (0, 1000):
        run(target, *(step for n in range(first, first + 100) for step in ("one", n)))
        assert set(daemon.scrape().by("busy_total", "arg0")) == {*map(str, range(first, first + 4)), "__overflow__"}
        wait_for(lambda: keys_in_the_kernel(daemon) == 0)
        # One more series that comes and goes: by then the retired slots have been offered again.
        run(target, "one", first + 500)
        daemon.wait(lambda metrics: metrics.value("probe_series") == 0)
    assert daemon.scrape().books("busy") == {"hits": 202, "recorded": 202}


def test_keys_of_dead_processes_are_freed_and_their_totals_stay(start, target):
    daemon = start('each: {uprobe: "TARGET:call", labels: [pid], latency: {timeout: 2s}}')
    with paused(target, "count", 2, "wait", "count", 1) as living:
        dead = [run(target, "pid", "count", 3).strip() for _ in range(5)]
        wait_for(lambda: keys_in_the_kernel(daemon) == 1)
    assert daemon.scrape().by("each_seconds_count", "pid") == dict.fromkeys([*dead, str(living.pid)], 3)


def test_a_hot_probe_is_suspended_and_tried_again(start, target):
    daemon = start('hot: {uprobe: "TARGET:call", max_rate: 100}')
    with paused(target, "steady", 0):
        suspended = daemon.wait(lambda metrics: metrics.state("hot") == ("suspended", "max_rate"))
    assert suspended.value("probe_up") == 0
    assert "over max_rate (100); trying again in 5 s" in daemon.log
    before = daemon.wait(lambda metrics: metrics.value("probe_up")).value("hot_total")
    run(target, "count", 10)
    assert daemon.scrape().value("hot_total") == before + 10 > suspended.value("hot_total") > 100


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


def test_ifname_follows_a_rename(start, target):
    daemon = start('on: {uprobe: "TARGET:call", labels: [ifname(arg0)]}', prefix=["unshare", "-n"])
    inside = ["nsenter", "-n", "-t", str(daemon.process.pid)]

    def labels():
        run(target, "one", 1)
        [probe] = json.loads(daemon.cli("status", "--json").stdout)["probes"]
        return {series["labels"]["ifname"] for series in probe["metrics"][0]["top"]}

    assert labels() == {"lo"}
    subprocess.run([*inside, "ip", "link", "set", "lo", "name", "home"], check=True)
    wait_for(lambda: labels() == {"lo", "home"})


def test_needs_beyond_the_limits_fail_one_probe_with_the_remedy(start):
    limits = ["setpriv", "--bounding-set", "-ipc_lock", "prlimit", "--nofile=140", "--memlock=0"]
    daemon = start(
        """
        small: {uprobe: "TARGET:call"}
        wide: {uretprobe: "TARGET:*"}
        roomy: {uprobe: "TARGET:call", events: [pid], ring_pages: 4096}
    """,
        prefix=limits,
    )
    metrics = daemon.scrape()
    assert metrics.state("wide") == metrics.state("roomy") == ("failed", "resources")
    assert ("LimitNOFILE=" in daemon.log, "LimitMEMLOCK=" in daemon.log) == (True, True)
    assert metrics.value("probe_map_bytes", probe="small") > 0
