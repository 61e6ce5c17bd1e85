"""Which code a name stands for: clones, versions, debug files, short names and addresses. And `only`."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import cli, sh, wait_for
from tests.support.workloads import has_breakpoint, paused, run

CLONES = """
#define BODY(m) { for (int i = 0; i < k; i++) n = n * m + k; asm volatile(""); return n; }
__attribute__((noinline)) int store(int n, int k) BODY(5)
int keep(int n, int k) __attribute__((alias("store")));
int main(int argc, char **argv)
{
    int total = store(argc, argc);
    for (int i = 0; i < 100; i++)
        total += store(i, 4);
    return total == 1;
}
"""
VERSIONED = """
int new_sum(int n) { return n + 2; }
int old_sum(int n) { return n < 0 ? 0 : new_sum(n) - 1; }
int new_step(int n) { return n + 3; }
int old_step(int n) { return n + 4; }
static void *choose(void) { return new_step; }
int new_copy(int) __attribute__((ifunc("choose")));
int old_copy(int n) { return n; }
#define VERSIONS(name) asm(".symver old_" #name ", " #name "@V1; .symver new_" #name ", " #name "@@V2");
VERSIONS(sum) VERSIONS(step) VERSIONS(copy)
"""
CALLS_BOTH_VERSIONS = """
int sum(int), step(int), first_sum(int), first_step(int);
asm(".symver first_sum, sum@V1; .symver first_step, step@V1");
int main(void) { for (int i = 0; i < 30; i++) i % 3 ? sum(i) + step(i) : first_sum(i) + first_step(i); }
"""


def compiled(path, source, *options):
    subprocess.run(["gcc", "-xc", "-", "-xnone", "-o", path, *map(str, options)], input=source.encode(), check=True)
    return path


def test_clones_and_aliases_count_once(start, tmp_path):
    program = compiled(tmp_path / "clones", CLONES, "-O3")
    assert "store.constprop" in sh(f"nm {program}")
    daemon = start(f"""
        stores: {{uprobe: "{program}:store", labels: [function], latency: }}
        both_names: {{uprobe: ["{program}:st*", "{program}:keep"]}}
        arguments: {{uprobe: "{program}:store", labels: [arg1]}}
        original: {{uprobe: "{program}:store+0", labels: [arg1]}}
    """)
    run(program)
    metrics = daemon.scrape()
    assert metrics.by("stores_seconds_count", "function") == {"store": 101}
    assert metrics.value("both_names_total") == 101
    assert metrics.state("arguments") == ("failed", "mismatch") and "has a clone whose arguments" in daemon.log
    assert metrics.by("original_total", "arg1") == {"1": 1}


def test_versions_count_once_and_an_indirect_function_not_at_all(start, tmp_path):
    (tmp_path / "script").write_text("V1 { global: sum; step; copy; new_sum; local: *; }; V2 {} V1;")
    options = ("-O1", "-shared", "-fPIC", "-s", f"-Wl,--version-script={tmp_path}/script")
    library = compiled(tmp_path / "libversions.so", VERSIONED, *options)
    program = compiled(tmp_path / "caller", CALLS_BOTH_VERSIONS, library)
    daemon = start(f"""
        all: {{uprobe: "{library}:[cs]*", labels: [function]}}
        old: {{uprobe: "{library}:step@V1"}}
        new: {{uprobe: "{library}:step@@V2"}}
        copies: {{uprobe: "{library}:copy"}}
        old_copies: {{uprobe: "{library}:copy@V1"}}
    """)
    run(program)
    metrics = daemon.scrape()
    assert metrics.by("all_total", "function") == {"sum": 30, "step": 30}
    assert [metrics.value(f"{name}_total") for name in ("old", "new", "old_copies")] == [10, 20, 0]
    assert (
        metrics.state("copies") == ("failed", "untraceable") and "skips a function (copy is an indirect" in daemon.log
    )


@pytest.mark.parametrize("place", ["target.debug", ".debug/target.debug", "packed"])
def test_symbols_come_from_a_debug_file(start, target, tmp_path, place):
    (tmp_path / ".debug").mkdir()
    sh(f"cd {tmp_path} && objcopy --only-keep-debug target {place} && strip target")
    if place == "packed":
        sh(f"cd {tmp_path} && xz packed && objcopy --add-section .gnu_debugdata=packed.xz target")
    else:
        sh(f"cd {tmp_path} && objcopy --add-gnu-debuglink={place} target")
    daemon = start("calls: {uprobe: TARGET:call, latency: }")
    run(target, "count", 5)
    assert daemon.scrape().value("calls_seconds_count") == 5


def test_a_container_has_its_own_debug_file_by_build_id(start, target, tmp_path):
    build_id = sh(f"readelf -n {target}").partition("Build ID: ")[2].split()[0]
    stripped, folder = tmp_path / "stripped", tmp_path / "debug/.build-id" / build_id[:2]
    folder.mkdir(parents=True)
    sh(f"objcopy --only-keep-debug {target} {folder}/{build_id[2:]}.debug && strip -o {stripped} {target}")
    Path("/usr/lib/debug").mkdir(exist_ok=True)
    mounts = f"mount --bind {tmp_path}/debug /usr/lib/debug && mount --bind {stripped} {target}"
    script = f"{mounts} && exec {target} wait count 3"
    with paused("unshare", "-m", "sh", "-c", script):
        daemon = start("calls: {uprobe: TARGET:call}")
    assert daemon.scrape().value("calls_total") == 3


def test_a_damaged_copy_in_a_container_fails_alone(start, target, tmp_path):
    (tmp_path / "damaged").write_bytes(Path(target).read_bytes()[:4000])
    other = shutil.copy(target, tmp_path / "other")
    with paused("unshare", "-m", "sh", "-c", f"mount --bind {tmp_path}/damaged {target} && exec {other} wait"):
        daemon = start("calls: {uprobe: TARGET:call}")
    run(target, "count", 4)
    assert daemon.scrape().value("calls_total") == 4 and "a damaged one" in daemon.log


def test_a_glob_in_the_path_follows_new_versions(engine, configure, target, tmp_path, clock):
    def install(version):
        (tmp_path / version / "bin").mkdir(parents=True)
        return shutil.copy(target, tmp_path / version / "bin")

    def counted():
        return engine.snapshot().value("perfbpfd_calls_total")

    old, newer = install("15"), install("16")
    engine.apply(configure(f'calls: {{uprobe: "{tmp_path}/*/bin/target:call"}}'))
    run(old, "count", 2), run(newer, "count", 3)
    assert counted() == 5
    newest = install("17")
    clock.jump(11)
    wait_for(lambda: run(newest, "count", 1) is not None and counted() > 5)


def test_an_address_or_an_offset_must_be_the_start_of_an_instruction(start, target):
    listing = sh(f"objdump --disassemble=main --no-show-raw-insn {target}").partition(">:\n")[2]
    starts = [int(line.split(":")[0], 16) for line in listing.splitlines()[:12]]
    inside = next(address + 1 for address in starts if address + 1 not in starts)
    call = int(sh(f"nm {target} | grep ' call$'").split()[0], 16)
    daemon = start(f"""
        by_address: {{uprobe: "TARGET:{call:#x}", latency: }}
        by_offset: {{uprobe: "TARGET:main+{starts[2] - starts[0]}", labels: [function]}}
        inside: {{uprobe: "TARGET:{inside:#x}"}}
        header: {{uprobe: "TARGET:0x10"}}
        no_return: {{uprobe: "TARGET:{starts[2]:#x}", latency: }}
    """)
    run(target, "count", 6)
    metrics = daemon.scrape()
    assert (metrics.value("by_address_seconds_count"), metrics.value("by_offset_total")) == (6, 1)
    assert metrics.state("inside") == metrics.state("header") == ("failed", "unsafe")
    assert metrics.state("no_return") == ("failed", "mismatch")


def test_only_a_process_leaves_the_others_without_a_breakpoint(start, configure, target):
    def probes(pid):
        return f"""
            calls: {{uprobe: TARGET:call, only: {{pid: {pid}}}, labels: [comm], latency: }}
            notes: {{usdt: "TARGET:target:note", only: {{pid: {pid}}}}}
        """

    with contextlib.ExitStack() as stack:
        chosen, bystander = (
            stack.enter_context(paused(target, "name", name, "wait", "count", 5, "note", 1)) for name in ("in", "out")
        )
        daemon = start(probes(chosen.pid))
        assert has_breakpoint(chosen) and not has_breakpoint(bystander)
    daemon.wait_for_log(f"no process is in its scope now (pid {chosen.pid})")
    with paused(target, "name", "next", "wait", "count", 2) as later:
        assert daemon.reload(configure(probes(later.pid))).returncode == 0
    metrics = daemon.scrape()
    assert metrics.by("calls_seconds_count", "comm") == {"in": 5, "next": 2}
    assert metrics.value("notes_total") == 1


def test_list_shows_names_as_people_write_them():
    listed = cli("list", "uprobe:libstdc++:std::ios_base::Init::*").stdout
    assert "  std::ios_base::Init::Init()\n" in listed and "_ZN" not in listed
    assert "  libstdcxx:throw(" in cli("list", "usdt:libstdc++:*").stdout
    assert "  readline\n" in cli("list", "uprobe:bash:readline").stdout
