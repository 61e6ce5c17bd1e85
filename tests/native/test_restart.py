"""Handing over to the next daemon. A small keeper stands in for systemd; the guest tier uses the real one."""

import os
import shutil
import signal
from pathlib import Path

from perfbpfd.running.state.store import MAX_STORED_HOOKS
from tests.support.daemon import wait_for
from tests.support.metrics import falls
from tests.support.workloads import paused, run


def renamed(program, old, new):
    """A new file, in which a symbol has another name."""
    upgrade = Path(shutil.copy(program, f"{program}.new"))
    upgrade.write_bytes(upgrade.read_bytes().replace(old, new))
    return upgrade


def test_totals_go_on_through_stops_and_crashes(keeper, configure, target):
    config = configure("""
        few: {uprobe: "TARGET:call", labels: [arg0], max_series: 3, events: [arg0]}
        timed: {uprobe: "TARGET:call", latency: , labels: [pid], expire: 1h}
    """)
    daemon = keeper.start(config)
    with paused(target, "steady", 100) as load:
        for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM):
            before = daemon.scrape()
            daemon.stop(how)
            daemon = keeper.start(config)
            assert falls(before, daemon.scrape()) == {}
    with daemon:
        metrics, made = daemon.scrape(), int(load.output)
    assert metrics.value("few_total") == metrics.value("timed_seconds_count") == made
    assert metrics.value("few_total", arg0=0) == -(-made // 7)
    assert metrics.books("few")["events_delivered"] + metrics.books("few")["events_lost"] == made


def test_rings_are_adopted_and_their_losses_count_once(keeper, configure, target, tmp_path):
    (tmp_path / "own.c").write_text(
        "BPF_PERF_OUTPUT(out); struct note { long n; };\n"
        "int f(struct pt_regs *ctx, long n) { struct note note = {n}; return out.perf_submit(ctx, &note, 8); }"
    )
    config = configure("""
        own: {ring_pages: 1, program: {file: own.c, attach: {f: {uprobe: "TARGET:call"}}}}
        made: {ring_pages: 1, uprobe: "TARGET:call", events: [arg0]}
    """)
    stored = []
    for total in (3000, 6000, 9000):
        daemon = keeper.start(config)
        stored.append(keeper.named("ring-"))
        daemon.process.send_signal(signal.SIGSTOP)
        run(target, "count", 3000)
        daemon.process.send_signal(signal.SIGCONT)
        for name in ("own", "made"):
            books = daemon.scrape().books(name)
            assert books["events_delivered"] + books["events_lost"] == total
            assert daemon.events(name, 1)
        daemon.stop(signal.SIGKILL)
    assert stored[0] == stored[1] == stored[2]
    assert len(stored[0]) == 2 * os.cpu_count()


def test_a_ring_that_has_left_its_map_is_not_adopted(keeper, configure, target):
    config = configure('calls: {uprobe: "TARGET:call", events: [arg0]}')
    keeper.start(config).stop(signal.SIGKILL)
    replaced = {name: keeper.stored.pop(name) for name in keeper.named("ring-")}
    keeper.start(config).stop(signal.SIGKILL)
    for name in keeper.named("ring-"):
        os.close(keeper.stored.pop(name))
    keeper.stored |= replaced
    with keeper.start(config) as daemon:
        run(target, "count", 5)
        assert daemon.scrape().books("calls")["events_delivered"] == 5
    assert replaced and not replaced.keys() & keeper.named("ring-")


def test_rings_make_way_for_totals_and_hooks(keeper, configure, target):
    noted, plain = 'noted: {uprobe: "TARGET:call", events: [arg0]}', 'plain: {uprobe: "TARGET:call"}'
    keeper.start(configure(f"{noted}\n{plain}")).stop(signal.SIGKILL)
    keeper.size = len(keeper.stored) - len(keeper.named("ring-"))
    keeper.start(configure(noted)).stop(signal.SIGKILL)
    for total in (5, 10):
        with keeper.start(configure(f"{noted}\n{plain}")) as daemon:
            run(target, "count", 5)
            metrics = daemon.scrape()
            assert metrics.value("plain_total") == metrics.books("noted")["events_delivered"] == total
            assert "it will miss the hits" not in daemon.log


def test_a_crash_does_not_rename_what_was_counted(keeper, configure, target):
    config = configure('calls: {uprobe: "TARGET:cal[lx]", labels: [function]}')
    daemon = keeper.start(config)
    for _ in range(2):
        run(target, "count", 5)
        daemon.scrape()
    daemon.stop(signal.SIGKILL)
    os.replace(renamed(target, b"\0call\0", b"\0calx\0"), target)
    with keeper.start(config) as daemon:
        assert daemon.scrape().by("calls_total", "function") == {"call": 10}


def test_a_start_from_before_a_gap_is_not_paired_with_a_later_end(keeper, configure, target):
    config = configure('t: {uprobe: "TARGET:begin", latency: {key: arg0, until: {uprobe: "TARGET:finish"}}}')
    with keeper.start(config):
        run(target, "begin", 1, 0)
    for name in keeper.named("event-"):
        os.close(keeper.stored.pop(name))
    with keeper.start(config) as daemon:
        run(target, "finish", 1, 0)
        assert daemon.scrape().books("t") == {"hits": 1, "expired": 1}


def test_what_is_stale_or_damaged_starts_afresh(keeper, configure, target):
    probes = "\n".join(
        f'{name}: {{uprobe: "TARGET:call"}}' for name in ("kept", "changed", "damaged", "partial", "removed")
    )
    with keeper.start(configure(probes)):
        run(target, "count", 5)
    names = {(name.split(".")[0], name.split(".")[2]): name for name in keeper.stored}
    os.pwrite(keeper.stored[names["damaged", "journal"]], b"\xff" * 8192, 4096)
    os.close(keeper.stored.pop(names["partial", "map-0"]))
    probes = probes.replace("changed: {", "changed: {labels: [comm], ").rpartition("\n")[0]
    with keeper.start(configure(probes)) as daemon:
        run(target, "count", 2)
        assert daemon.scrape().by("probe_recorded_total", "probe") == {
            "kept": 7,
            "changed": 2,
            "damaged": 2,
            "partial": 2,
        }
    assert sorted(name.split(".")[0] for name in keeper.named("event-")) == ["changed", "damaged", "kept", "partial"]


def test_a_probe_that_cannot_run_yet_shows_its_totals(keeper, configure, target):
    config = configure('calls: {uprobe: "TARGET:call", labels: [function], latency: , events: [arg0]}')
    with keeper.start(config) as daemon:
        run(target, "count", 2)
        before = daemon.scrape()
    run(target, "count", 3)
    os.rename(target, f"{target}.away")
    with keeper.start(config) as daemon:
        assert falls(before, daemon.scrape()) == {}
    with keeper.start(config) as daemon:
        metrics = daemon.scrape()
        assert metrics.state("calls") == ("waiting", "binary")
        assert metrics.by("calls_seconds_count", "function") == {"call": 5}
        os.rename(f"{target}.away", target)
        daemon.wait(lambda metrics: metrics.value("probe_up"))
        run(target, "count", 4)
        assert daemon.scrape().books("calls") == {"hits": 9, "recorded": 9, "events_delivered": 6, "events_lost": 3}


def test_a_probe_that_is_edited_while_it_waits_starts_afresh(keeper, configure, target):
    probe = 'calls: {{uprobe: "TARGET:call", filter: arg0 {} 2}}'.format
    with keeper.start(configure(probe("<"))):
        run(target, "count", 5)
    os.rename(target, f"{target}.away")
    with keeper.start(configure(probe("<"))) as daemon:
        assert daemon.reload(configure(probe(">"))).returncode == 0
        os.rename(f"{target}.away", target)
        assert daemon.wait(lambda metrics: metrics.value("probe_up")).books("calls") == {}


def test_what_is_stored_is_capped(keeper, configure, tmp_path):
    def under_systemd(version):
        """With both of the variables that give the store's size, which must not pass for a later version."""
        (tmp_path / "systemctl").write_text(f"#!/bin/sh\necho 'systemd {version} ({version}.1-1)'\n")
        (tmp_path / "systemctl").chmod(0o755)
        return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PERFBPFD_FDSTORE": "250"}

    probes = "\n".join(f'p{n}: {{uretprobe: "TARGET:[bfgn][aei]*", multi_links: false}}' for n in range(5))
    with keeper.start(configure(probes), env=under_systemd(253)) as daemon:
        assert daemon.scrape().value("probe_up") == 5
        assert "it will miss the hits during a restart" in daemon.log
    assert 0 < len(keeper.named("event-")) <= MAX_STORED_HOOKS
    with_stored_hooks = {name.partition(".")[0] for name in keeper.named("event-")}
    # From systemd 254, only the size of the store limits them.
    with keeper.start(configure(probes), env=under_systemd(254)) as daemon:
        assert "it will miss the hits during a restart" not in daemon.log
        # Each probe that had no room has a gap, and no other has.
        gaps = daemon.scrape().by("probe_gaps_total", "probe", reason="restart")
        assert gaps == {f"p{n}": int(f"p{n}" not in with_stored_hooks) for n in range(5)}
        assert set(gaps.values()) == {0, 1}
    assert len(keeper.named("event-")) > MAX_STORED_HOOKS


def test_totals_take_the_room_of_other_probes_hooks(keeper, configure, target):
    keeper.size = 9
    config = configure("\n".join(f'p{n}: {{uprobe: "TARGET:call"}}' for n in range(3)))
    for starts in (1, 2):
        with keeper.start(config) as daemon:
            run(target, "count", 1)
            assert daemon.scrape().by("probe_hits_total", "probe") == dict.fromkeys(("p0", "p1", "p2"), starts)


def test_a_scrape_during_the_adoption_waits_for_the_totals(keeper, configure, target, tmp_path):
    config = configure('calls: {uprobe: "TARGET:call"}')
    with keeper.start(config):
        run(target, "count", 5)
    # With an empty cache it must compile first, and it serves long before that is done.
    with keeper.start(config, wait=False, env={"CACHE_DIRECTORY": str(tmp_path / "empty")}) as daemon:
        daemon.wait_for_log("serving ")
        assert daemon.scrape().value("calls_total") == 5


def test_systemd_is_told_of_readiness_and_its_watchdog_is_fed(keeper, configure):
    with keeper.start(configure("{}"), env={"WATCHDOG_USEC": "100000"}):
        wait_for(lambda: keeper.notices.count("WATCHDOG=1") > 5)
        assert "READY=1\nSTATUS=0 of 0 probes attached" in keeper.notices
