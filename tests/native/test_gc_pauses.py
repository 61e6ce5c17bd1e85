"""The bundled gc_pauses, with its targets moved to private copies of the JVM and of Python."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from perfbpfd.probes.catalog import bundled
from tests.support.daemon import wait_for
from tests.support.workloads import SOURCES, paused, run

JDK = Path("/usr/lib/jvm/default-java").resolve()
PYTHON = Path("/usr/bin/python3").resolve()
SAFEPOINT = re.compile(r'Safepoint "(\w+)".* At safepoint: (\d+) ns')
PAUSE = re.compile(r" Pause .* ([\d.]+)ms$", re.MULTILINE)
# How the names of each collector's operations begin.
OPERATIONS = {"G1": "G1", "Parallel": "Parallel", "Serial": "GenCollect|Serial", "Z": "Z"}


def config_under(root):
    """The probe's file, with this folder in the place of / in its targets."""
    return "inventory: false\n" + bundled()["gc_pauses"].read_text().replace("- /", f"- {root}/")


def install(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(shutil.copy(source, path.with_name("partial")))
    return partial.rename(path)


def install_jdk(home):
    """A JDK with its own launcher and libjvm.so. Its other files are links."""
    shutil.copytree(JDK, home, symlinks=True, copy_function=lambda source, path: Path(path).symlink_to(source))
    for name in ("bin/java", "lib/libjli.so", "lib/server/libjvm.so"):
        install(JDK / name, home / name)
    return home / "bin/java"


def assert_nothing_is_missing(metrics):
    assert metrics.books("gc_pauses").keys() <= {"hits", "recorded", "filtered"}
    assert not metrics.value("probe_unmatched_ends_total", probe="gc_pauses")
    assert not metrics.value("probe_gaps_total", probe="gc_pauses", reason="skipped")


def test_it_waits_for_a_runtime_and_then_agrees_with_pythons_callbacks(engine, scrape, tmp_path):
    engine.apply(config_under(tmp_path))
    assert scrape().state("gc_pauses") == ("waiting", "binary")
    install("/bin/true", tmp_path / "usr/local/bin/python3.9")
    python = install(PYTHON, tmp_path / "usr/bin" / PYTHON.name)
    wait_for(lambda: scrape().state("gc_pauses")[0] != "waiting")
    with paused(python, "-I", "-S", SOURCES / "garbage.py", 300_000) as child:
        before = scrape()
    own, after = json.loads(child.output), scrape()
    for generation, (count, seconds) in enumerate(zip(own["counts"], own["seconds"], strict=True)):
        labels = {"runtime": "python", "collection": f"generation{generation}"}
        counted, timed = (
            after.value(name, **labels) - (before.value(name, **labels) or 0)
            for name in ("gc_pauses_seconds_count", "gc_pauses_seconds_sum")
        )
        assert counted == count > 0
        # The callbacks lie outside the probes, and so include the cost of both breakpoints.
        assert (seconds / 2 if generation == 2 else 0) < timed < seconds
    assert_nothing_is_missing(after)


@pytest.mark.parametrize(("has_python", "collectors"), [(False, ["G1", "Z"]), (True, ["Parallel", "Serial"])])
def test_it_agrees_with_the_jvms_log(engine, scrape, tmp_path, has_python, collectors):
    if has_python:
        install(PYTHON, tmp_path / "usr/bin" / PYTHON.name)
    java = install_jdk(tmp_path / "opt/java/openjdk")
    run(JDK / "bin/javac", "-J-XX:TieredStopAtLevel=1", "-d", tmp_path, SOURCES / "Garbage.java")
    engine.apply(config_under(tmp_path))
    for collector in collectors:
        before = scrape()
        options = f"-XX:+Use{collector}GC", "-Xmx96m", "-Xlog:gc,gc+phases,safepoint"
        log = run(java, *options, "-cp", tmp_path, "Garbage", 300_000)
        after = scrape()
        counts, sums = (
            Counter(after.by(name, "collection", runtime="jvm")) - Counter(before.by(name, "collection", runtime="jvm"))
            for name in ("gc_pauses_seconds_count", "gc_pauses_seconds_sum")
        )
        safepoints = SAFEPOINT.findall(log)
        assert "ThreadDump" in dict(safepoints)
        of_collector = [(name, int(time)) for name, time in safepoints if re.match(OPERATIONS[collector], name)]
        assert counts == Counter(name for name, _ in of_collector) != {}
        # Each pause of the collector's log lies inside its operation, and that inside its safepoint.
        logged = sum(float(time) - 0.001 for time in PAUSE.findall(log)) / 1e3
        assert 0 < logged < sums.total() < sum(time for _, time in of_collector) / 1e9, collector
    assert_nothing_is_missing(after)
