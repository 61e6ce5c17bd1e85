"""The bundled probe `heap`, on each allocator. It hooks only the test's own process."""

import os
import subprocess
import sys

import pytest

from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import PATIENCE, PERFBPFD, cli, sh
from tests.support.holder import KEPT_BY_HEAP, holding
from tests.support.profiles import among, parse_folded, weights_by_names
from tests.support.workloads import SOURCES, build

JEMALLOC = {"LD_PRELOAD": f"/usr/lib/{MACHINE}-linux-gnu/libjemalloc.so.2"}
# It renews a buffer until the first file appears. Then it does its work, and makes the second.
LEAKY_PYTHON = """
import mmap, os, sys, time
kept, chain = [None] * 20, None
def renew():
    global latest
    latest = bytearray(2_999_999)
def resize():
    with mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE) as mapping:
        mapping.resize(8 << 20)
def remember(turn):
    kept[turn] = bytearray(99_999)
def remember_small():
    global chain
    for _ in range(5000):
        chain = (chain, 1.5)
def parse():
    return len(bytearray(500_000))
print(flush=True)
while not os.path.exists(sys.argv[1]):
    renew(), time.sleep(0.01)
for turn in range(20):
    parse(), renew(), resize(), remember(turn), remember_small()
os.mkdir(sys.argv[2]), time.sleep(1000)
"""


def heap_of(process):
    return f"inventory: false\ninclude: [heap]\nprobes: {{heap: {{only: {{pid: {process.pid}}}}}}}"


@pytest.mark.parametrize("allocator", ["glibc", "jemalloc", "musl"])
def test_the_whole_family_is_counted_once(engine, scrape, tmp_path, allocator):
    program = build("holder")
    if allocator == "musl":
        sh(f"musl-gcc -O1 -o {tmp_path}/holder {SOURCES}/holder.c")
        program = tmp_path / "holder"
    with holding(program, env=os.environ | (JEMALLOC if allocator == "jemalloc" else {})) as process:
        engine.apply(heap_of(process))
        process.do("heap", 20)
        metrics, stacks = scrape(), weights_by_names(engine.profile("heap"))
        assert among(stacks, *KEPT_BY_HEAP) == {name: 20 * size for name, (_, size) in KEPT_BY_HEAP.items() if size}
        assert metrics.value("heap_outstanding_bytes") == sum(stacks.values())
        assert metrics.value("heap_outstanding") == 20 * sum(blocks for blocks, _ in KEPT_BY_HEAP.values())
        assert metrics.value("probe_replaced_total") == 0
        assert engine.snapshot().probes[0].verdict == "complete"


@pytest.mark.parametrize("environment", [{}, JEMALLOC], ids=["libstdc++", "jemalloc"])
def test_new_and_delete(engine, environment):
    with holding(build("news"), env=os.environ | environment) as process:
        engine.apply(heap_of(process))
        for _ in range(10):
            process.do("again")
        assert among(weights_by_names(engine.profile("heap")), "keeps", "deletes") == {"keeps": 12_840}


def test_a_signal_handler_may_map_memory_on_a_stack_of_its_own(engine):
    with holding(build("holder")) as process:
        engine.apply(heap_of(process))
        process.do("signals")
        assert engine.snapshot().value("perfbpfd_heap_outstanding_bytes") < 5000


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-static"], "has its own malloc, which is not hooked"),
        (["-static", "-s"], "is linked statically, and is not hooked"),
    ],
    ids=["static", "stripped"],
)
def test_an_allocator_that_is_not_hooked_is_a_gap(engine, options, cause):
    with holding(program := build("holder", options=tuple(options))) as process:
        engine.apply(heap_of(process))
        [probe] = engine.snapshot().probes
    assert probe.verdict == "1 gap where sites were skipped"
    assert f"skipped: {program} {cause}" in probe.warnings


def test_one_command_finds_a_leak_in_python(tmp_path):
    begin, end = tmp_path / "begin", tmp_path / "end"
    its_work = f"touch {begin}; until [ -e {end} ]; do sleep 0.05; done"
    with subprocess.Popen([sys.executable, "-c", LEAKY_PYTHON, begin, end], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            done = cli("profile", "heap", "--pid", child.pid, "--", "sh", "-c", its_work)
        finally:
            child.kill()
    assert done.returncode == 0, done.stderr
    stacks = parse_folded(done.stdout)
    held = among(stacks, "remember (<string>)", "remember_small (<string>)", "renew (<string>)")
    assert sum(stacks.values()) - sum(held.values()) < 10_000, done.stdout
    # 100,000 tuples take 64 bytes each, in arenas of up to 1 MiB.
    assert held.pop("remember_small (<string>)", 0) == pytest.approx(6_400_000, abs=1.5 * (1 << 20)), done.stdout
    assert held == {"remember (<string>)": 2_000_000, "renew (<string>)": 3_000_000}, done.stdout


def test_it_is_refused_without_a_scope_and_tells_of_a_process_that_has_ended(tmp_path):
    (tmp_path / "heap.yaml").write_text("include: [heap]")
    checked = cli("check", "--offline", "-c", tmp_path / "heap.yaml")
    assert checked.returncode == 2 and "give it only: {unit: NAME}" in checked.stderr
    with holding(build("holder")) as process:
        command = [*PERFBPFD, "profile", "heap", "--pid", str(process.pid), "--", "kill", "-9", str(process.pid)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and "the process has ended, and what it held has gone with it" in done.stderr
