"""The .deb under a real systemd: an earlier release is installed, upgraded to this checkout, and purged."""

import contextlib
import itertools
import os
import re
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from perfbpfd import __version__
from tests.support.daemon import sh, wait_for
from tests.support.kernel import GETPPID, block_softirqs, leaving_nothing
from tests.support.packages import LEFT_TO_THE_PACKAGE, checkout_package, place_bytecode, released_package
from tests.support.releases import EARLY, LATEST, release
from tests.support.service import assert_none_falls, try_scrape
from tests.support.stage import Stage
from tests.support.workloads import paused, run

PORT = 19435
BUNDLED = sorted(path.stem for path in (release(EARLY) / "perfbpfd/catalog").glob("*.yaml"))
# The package's own file includes these, which the early release lacks.
NEW_DEFAULTS = ("cpu_profile", "disk_traffic", "tcp_connect_duration", "tcp_listen_overflows")
OWN_CONFIG = Path("/etc/perfbpfd/test.yaml")
CONFIG = f"""
include: [{", ".join(BUNDLED)}]
inventory: {{run_time: true}}
probes:
  parent_lookups: {{kprobe: {GETPPID}, filter: comm == steady, events: [pid]}}
"""
DROP_INS = Path("/run/systemd/system/perfbpfd.service.d")
OTHER_CONFIG = Path("/run/test-package.yaml")
# Only 0.1.0 takes this label without brackets.
WRONG_NOW = f"""
include: [forks, failed_opens, fsync_duration, tcp_retransmits, tcp_connections]
probes:
  parent_lookups: {{kprobe: {GETPPID}, filter: comm == steady, labels: {{one: pid & 0 + 1}}, events: [pid]}}
"""
# How often each round of `trigger_every_probe` goes to sleep, loads a BPF program, and looks up its parent.
SLEEPS, LOADS, LOOKUPS = 30, 100, 11


def service(*names):
    shown = dict(line.split("=", 1) for line in sh(f"systemctl show -p {','.join(names)} perfbpfd").splitlines())
    return tuple(shown[name] for name in names)


def scrape():
    return wait_for(lambda: try_scrape(PORT), "a scrape")


def files_left():
    places = ("etc", "etc/systemd/system/*", "run", "usr/bin", "usr/lib/python3/dist-packages")
    places += ("usr/lib/systemd/system", "usr/lib/sysusers.d", "usr/share/doc", "var/cache", "var/log")
    places += ("var/lib/systemd/*", "var/lib/systemd/*/*")
    return sorted(str(path) for place in places for path in Path("/").glob(f"{place}/perfbpfd*"))


@contextlib.contextmanager
def compiling_on_the_host():
    """Lets the unit use the compiler of `scripts/guest --host-compiler`. test_service.py runs bcc in the sandbox."""
    DROP_INS.mkdir()
    if compiler := os.environ.get("PERFBPFD_BCC_PYTHON"):
        settings = f"Environment=PERFBPFD_BCC_PYTHON={compiler}\nReadWritePaths=-/run/exchange/compile"
        (DROP_INS / "host-compiler.conf").write_text(f"[Service]\n{settings}\n")
    try:
        yield
    finally:
        shutil.rmtree(DROP_INS)


@pytest.fixture
def stage(tmp_path):
    """Afterwards, it clears away what a failure left."""
    # The package has a manual page, so dpkg would have all of the host's indexed again. That takes a guest minutes.
    Path("/var/lib/man-db/auto-update").unlink(missing_ok=True)
    with Stage(tmp_path) as stage, compiling_on_the_host():
        yield stage
        OTHER_CONFIG.unlink(missing_ok=True)
        OWN_CONFIG.unlink(missing_ok=True)
        if files_left():
            print(sh("journalctl --unit perfbpfd --lines 100"))
            sh("dpkg --purge perfbpfd")


def trigger_every_probe(stage, work):
    """Returns by how much the totals must have grown, by metric and labels."""
    expected = Counter()

    def expect(count, name, **labels):
        expected[name, tuple(labels.items())] += count

    def act(unit, step, count, *path, adds, **labels):
        """A step that adds `count` to one metric of its unit."""
        stage.act(unit, step, count, *path)
        expect(count, adds, unit=f"{unit}.service", **labels)

    act("forker", "forks", 5, adds="forks_total")
    act("launcher", "execs", 2, adds="execs_total")
    act("crasher", "crashes", 2, adds="fault_signals_total", signal="SIGSEGV")
    act("opener", "missing_files", 7, adds="failed_opens_total", error="ENOENT")
    act("closer", "bad_closes", 6, adds="syscall_errors_total", error="EBADF")
    act("reader", "cache_misses", 9, stage.device, adds="page_cache_adds_total")
    act("squeezed", "reclaims", 1, stage.device, adds="reclaim_stall_seconds_count")
    act("hungry", "ooms", 1, adds="oom_kills_total")
    act("refused", "refusals", 4, adds="tcp_resets_received_total")
    act("server", "late_accepts", 3, adds="tcp_accept_wait_seconds_count")
    for kind in ("ext4", "xfs"):
        stage.act(kind, "files", 1, stage.file_on(kind))
        for operation, count in {"open": 1, "write": 2, "sync": 3, "read": 4}.items():
            expect(count, f"{kind}_duration_seconds_count", unit=f"{kind}.service", operation=operation)
        expect(3, "fsync_duration_seconds_count", unit=f"{kind}.service")
    stage.act("disk", "direct_io", 20, stage.device)
    expect(2, "block_io_duration_seconds_count", device=Path(stage.device).name, operation="write")
    stage.act("stray", "stray_datagrams6", 8)
    expect(8, "packet_drops_total", protocol="ipv6", reason="NO_SOCKET")
    expect(int(stage.act("caller", "retransmits", 2)), "tcp_retransmits_total", unit="caller.service")
    expect(10 - int(stage.act("flooded", "flood", 10)), "udp_receive_drops_total", unit="flooded.service")
    sh("modprobe dummy numdummies=0 && rmmod dummy")
    expect(1, "module_loads_total", module="dummy")

    # What these add is not known exactly beforehand.
    stage.act("spinner", "spin", 6)
    stage.act("sleeper", "sleeps", SLEEPS)
    run(work, "flicker", "brief", LOADS, "name", "steady", "getppid", LOOKUPS)
    return expected


def scrape_with_uncounted_softirqs():
    """A scrape, and the numbers of block softirqs that it may lack: the kernel's own count can grow meanwhile."""
    before, metrics, after = block_softirqs(), scrape(), block_softirqs()
    counted = metrics.value("softirq_duration_seconds_count", kind="block") or 0
    return metrics, set(range(before - counted, after - counted + 1))


def assert_totals_are_whole(metrics, stage, expected, rounds):
    counted = {(name, labels): metrics.value(name, **dict(labels)) for name, labels in expected}
    assert counted == dict(expected)
    throttled = stage.statistic("spinner", "cpu.stat", "throttled_usec") / 1e6
    timed = metrics.value("cpu_throttle_duration_seconds_sum", unit="spinner.service")
    assert timed == pytest.approx(throttled, rel=0.1)
    # Joining the unit and exiting may sleep too.
    waits = metrics.value("runqueue_wait_seconds_count", unit="sleeper.service")
    assert rounds * SLEEPS <= waits < (rounds + 1) * SLEEPS
    compared = [name for name, _ in expected] + ["cpu_throttle_duration", "runqueue_wait", "softirq_duration"]
    assert [probe for probe in BUNDLED if not any(name.startswith(probe) for name in compared)] == []


@contextlib.contextmanager
def installed(name):
    """Installs a release. Afterwards it removes and purges whatever version is there, which must leave nothing."""
    with leaving_nothing() as added:
        place_bytecode(released_package(name))
        sh(f"dpkg --install {released_package(name)}")
        assert service("ActiveState", "UnitFileState", "User") == ("active", "enabled", "perfbpfd")
        yield
        assert any("kprobe" in each for each in added())
        OWN_CONFIG.unlink(missing_ok=True)
        sh("dpkg --remove perfbpfd")
        assert service("LoadState", "ActiveState") == ("not-found", "inactive")
    assert Path("/etc/perfbpfd/perfbpfd.yaml").exists()
    sh("dpkg --purge perfbpfd")
    assert files_left() == []
    assert "perfbpfd" not in Path("/etc/passwd").read_text() + Path("/etc/group").read_text()


def unpack():
    """The first step of an upgrade, as apt takes it. The old daemon runs on without its files."""
    sh(f"dpkg --unpack {checkout_package()}")
    place_bytecode(checkout_package())


def complaints(since):
    """The distribution's libraries are older than pip's, and only these tests run on them."""
    log = sh(f"journalctl --unit perfbpfd --output cat --since @{since:.0f}")
    return re.findall(r"^(?:warning:|error:|Traceback).*", log, re.MULTILINE)


@pytest.mark.long
def test_the_early_release_upgrades_with_the_totals_of_every_bundled_probe(stage, work):
    """Its hooks are replaced, with a gap. So only the work before and after that must be counted exactly."""
    started = time.time()
    OWN_CONFIG.parent.mkdir(exist_ok=True)
    OWN_CONFIG.write_text(CONFIG)
    # So that every probe can attach.
    stage.file_on("ext4")
    stage.file_on("xfs")

    with installed(EARLY):
        first, uncounted_at_first = scrape_with_uncounted_softirqs()
        expected = trigger_every_probe(stage, work)
        unpack()
        last_of_old, uncounted_by_old = scrape_with_uncounted_softirqs()
        # No scrape of the old daemon sees this round, nor the new series.
        expected += trigger_every_probe(stage, work)
        stage.act("newcomer", "forks", 3)
        with paused(work, "name", "steady", "steady", 250_000) as load:
            sh("dpkg --configure perfbpfd")
        assert service("ActiveState", "NRestarts") == ("active", "0")
        assert list(Path("/usr/lib/python3/dist-packages/perfbpfd").rglob(LEFT_TO_THE_PACKAGE))
        upgraded, uncounted_after_gap = scrape_with_uncounted_softirqs()
        expected += trigger_every_probe(stage, work)
        last, uncounted_at_last = scrape_with_uncounted_softirqs()
        assert_totals_are_whole(last, stage, expected, rounds=3)
        assert complaints(started) == []

    scrapes = first, last_of_old, upgraded, last
    assert_none_falls(scrapes)
    assert [list(each.by("build_info", "version")) for each in scrapes] == 2 * [["0.1.0"]] + 2 * [[__version__]]
    upgraded_probes = dict.fromkeys([*BUNDLED, "parent_lookups"], 1)
    assert first.by("probe_up", "probe") == upgraded_probes
    assert last.by("probe_up", "probe") == upgraded_probes | dict.fromkeys(NEW_DEFAULTS, 1)
    assert uncounted_at_first & uncounted_by_old and uncounted_after_gap & uncounted_at_last
    assert last.value("forks_total", unit="newcomer.service") == 3
    assert last.by("probe_gaps_total", "probe", reason="restart") == upgraded_probes | dict.fromkeys(NEW_DEFAULTS, 0)
    lookups = [each.value("parent_lookups_total") for each in scrapes]
    # The load is all that can fall into the gap.
    assert lookups[:2] == [0, LOOKUPS] and 2 * LOOKUPS < lookups[2] <= 2 * LOOKUPS + int(load.output)
    counted, books = lookups[3], last.books("parent_lookups")
    assert counted == lookups[2] + LOOKUPS
    assert counted == books["events_delivered"] + books.get("events_lost", 0)
    # At least each round's, since the daemons and systemd load programs too.
    for name in ("bpf_program_loads_total", "bpf_program_unloads_total"):
        totals = [metrics.value(name) for metrics in scrapes]
        assert all(later - earlier >= LOADS for earlier, later in itertools.pairwise(totals)), (name, totals)
    assert last.value("bpf_program_runs_total", name="parent_lookups") > 0


@pytest.mark.long
def test_0_1_0_misses_no_hit_though_its_configuration_is_refused(stage, work):
    """The package does not restart it. The administrator then does so too early, and only later mends the file."""
    started = time.time()
    OTHER_CONFIG.write_text(WRONG_NOW)
    command = f"ExecStart=\nExecStart=/usr/bin/perfbpfd run --config {OTHER_CONFIG}"
    (DROP_INS / "other-config.conf").write_text(f"[Service]\n{command}\n")
    file, scrapes = stage.file_on("ext4"), []
    sent_again = []

    def work_and_scrape():
        sent_again.append(int(stage.act("caller", "retransmits", 1)))
        stage.ask("talker", "talks", 1, "4")
        stage.act("forker", "forks", 5)
        stage.act("opener", "missing_files", 7)
        stage.act("writer", "files", 1, file)
        scrapes.append(scrape())
        return scrapes[-1]

    with installed(LATEST):
        old_process = service("MainPID")
        with paused(work, "name", "steady", "steady", 100_000) as load:
            work_and_scrape()
            unpack()
            said = sh("dpkg --configure perfbpfd 2>&1")
            assert f"{OTHER_CONFIG}:4:" in said and "sudo systemctl restart perfbpfd" in said
            assert work_and_scrape().by("build_info", "version") == {"0.1.0": 1}
            assert service("MainPID") == old_process

            sh("systemctl restart perfbpfd")
            assert "the configuration was refused" in service("StatusText")[0]
            work_and_scrape()
            waiting = scrapes.pop()
            assert (waiting.value("config_last_reload_successful"), waiting.counters()) == (0, {})
            OTHER_CONFIG.write_text(WRONG_NOW.replace("pid & 0", "(pid & 0)"))
            sh("systemctl reload perfbpfd")
        last = work_and_scrape()
        assert service("ActiveState", "NRestarts") == ("active", "0")
        old_warning, *others = complaints(started)
        assert "add brackets" in old_warning and others == ["error: configuration refused; nothing has changed:"]

    assert_none_falls(scrapes)
    assert last.by("build_info", "version") == {__version__: 1}
    assert last.value("forks_total", unit="forker.service") == 4 * 5
    assert last.value("failed_opens_total", unit="opener.service", error="ENOENT") == 4 * 7
    assert last.value("fsync_duration_seconds_count", unit="writer.service") == 4 * 3
    # The metrics of these two have other shapes now, or have gone to companions.
    assert last.value("tcp_retransmits_total", unit="caller.service") == sum(sent_again)
    assert last.value("tcp_connections_sent_bytes_total", unit="talker.service", side="client") == 4 * 1000
    assert last.value("tcp_connections_life_seconds_count", unit="talker.service") == 4 * 2
    made, books = int(load.output), last.books("parent_lookups")
    assert last.value("parent_lookups_total", one=1) == made == books["events_delivered"] + books.get("events_lost", 0)
    assert not last.value("probe_gaps_total")
