"""The life of the .deb under a real systemd: installed, upgraded under load, removed and purged."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.daemon import ROOT, get, sh, wait_for
from tests.support.metrics import Metrics, falls

OLD, NEW = "1.0.0", "1.0.1"
OWN_CONFIG = Path("/etc/perfbpfd/test.yaml")
CALLS = "parent_lookups_total"
PROBE = f"""
probes:
  parent_lookups:
    kprobe: {{any: [__x64_sys_getppid, __arm64_sys_getppid]}}
    filter: pid == {os.getpid()}
"""


def service(*names: str) -> tuple[str, ...]:
    shown = dict(line.split("=", 1) for line in sh("systemctl show perfbpfd").splitlines())
    return tuple(shown[name] for name in names)


def scrape() -> Metrics:
    return Metrics(get(19435).body.decode())


def kernel_objects() -> set[str]:
    """Kprobes and BPF programs, but for systemd's own, which are all attached to cgroups."""
    programs = json.loads(sh("bpftool --json prog list"))
    kprobes = Path("/sys/kernel/debug/kprobes/list").read_text().splitlines()
    return {f"program {each['id']}" for each in programs if not each["type"].startswith("cgroup")} | {*kprobes}


def files_left() -> list[str]:
    places = ("etc", "etc/systemd/system/*", "run", "usr/bin", "usr/lib/python3/dist-packages")
    places += ("usr/lib/systemd/system", "usr/lib/sysusers.d", "usr/share/doc", "var/cache", "var/log")
    places += ("var/lib/systemd/*", "var/lib/systemd/*/*")
    return sorted(str(path) for place in places for path in Path("/").glob(f"{place}/perfbpfd*"))


@contextlib.contextmanager
def repeating(action: Callable[[], None], pause: float) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause):
            action()

    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        outcome.result()


@pytest.fixture
def packages(tmp_path: Path) -> Iterator[list[str]]:
    if os.environ.get("PERFBPFD_DISPOSABLE_HOST") != "1":
        pytest.fail("this test installs a package: run it with `make test-guest`")

    builder = shlex.quote(str(ROOT / "packaging/build-deb"))

    def build(version: str) -> str:
        return sh(f"{builder} --version {version} --output {tmp_path}").strip()

    with ThreadPoolExecutor() as pool:
        built = list(pool.map(build, (OLD, NEW)))
    yield built
    print(sh("journalctl --unit perfbpfd --lines 100"))
    OWN_CONFIG.unlink(missing_ok=True)
    if files_left():
        sh("dpkg --purge perfbpfd")


def test_the_package_installs_upgrades_without_a_gap_and_leaves_nothing(packages: list[str]) -> None:
    old, new = packages
    before, started = kernel_objects(), time.time()
    OWN_CONFIG.parent.mkdir(exist_ok=True)
    OWN_CONFIG.write_text(PROBE)

    sh(f"dpkg --install {old}")
    assert service("ActiveState", "UnitFileState", "User") == ("active", "enabled", "perfbpfd")
    scrapes = [scrape()]
    assert scrapes[0].by("build_info", "version") == {OLD: 1}
    up = scrapes[0].by("probe_up", "probe")
    assert len(up) > 1 and all(up.values()), "the default set must work inside the sandbox"
    sh("systemctl reload perfbpfd")

    def scrape_if_listening() -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            scrapes.append(scrape())

    made = []
    with repeating(lambda: made.append(os.getppid()), 0.02), repeating(scrape_if_listening, 2):
        wait_for(lambda: scrapes[-1].value(CALLS), "a call counted")
        sh(f"dpkg --install {new}")
    assert service("ActiveState", "NRestarts") == ("active", "0")
    wait_for(lambda: scrape().value(CALLS) == len(made), f"all {len(made)} calls counted")
    scrapes.append(scrape())
    assert scrapes[-1].by("build_info", "version") == {NEW: 1}
    assert not [fallen for pair in pairwise(scrapes) if (fallen := falls(*pair))]

    # The distribution's libraries are older than pip's, and only this test runs on them.
    log = sh(f"journalctl --unit perfbpfd --output cat --since @{started:.0f}")
    assert not re.findall(r"^(?:warning:|error:|Traceback).*", log, re.MULTILINE)

    assert any("getppid" in found for found in kernel_objects() - before)
    OWN_CONFIG.unlink()
    sh("dpkg --remove perfbpfd")
    assert service("LoadState", "ActiveState") == ("not-found", "inactive")
    wait_for(lambda: kernel_objects() <= before, "the last kprobe and BPF program to go")
    assert Path("/etc/perfbpfd/perfbpfd.yaml").exists()

    sh("dpkg --purge perfbpfd")
    assert files_left() == []
    assert "perfbpfd" not in Path("/etc/passwd").read_text() + Path("/etc/group").read_text()
