"""What the compiler's passes promise each other and the engine."""

import json
import re
import subprocess
from collections import Counter

import pytest

from perfbpfd.base.errors import ProbeError
from perfbpfd.compiling.compiler.description import MapId
from perfbpfd.compiling.compiler.plan import plan
from perfbpfd.compiling.compiler.prelude import prelude
from perfbpfd.compiling.front_ends.builder import Builder
from perfbpfd.compiling.loaders.cache import Cache
from perfbpfd.host.binaries import distinct
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.hook_checks import hook_uses
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.sources.base import WIDE_GLOB
from tests.support.recorded import facts, plan_of


def test_no_header_takes_the_name_of_anothers_macro():
    """The compiler would quietly use the later one everywhere."""
    definitions = Counter(re.findall(r"(?m)^#\s*define (\w+)", prelude()))
    assert [name for name, count in definitions.items() if count > 1] == []


def test_a_sites_id_never_changes():
    """It lies in the keys that earlier releases have stored."""
    assert plan_of(kprobe="vfs_write").groups[0].hooks[0].site_id == 0x6DA3448198DCEFC7


@pytest.mark.parametrize(
    ("target", "one", "other"),
    [
        ("vfs_write", "args.buf == a", "args.buf == " + "a" * 1000),
        ("vfs_write", "args.buf ~ a", f"args.buf ~ {'a' * 999}*"),
        ("vfs_write", "cgroup != a || cgroup != b", f"cgroup != {'a' * 1000} || cgroup != b"),
        ("vfs_write", "errno(retval) == 2 || errno(retval) == 3", "errno(retval) == EPERM || errno(retval) == 3"),
        ("cloned", "arg0 >= 1, arg1 == 1", "arg0 >= 0, arg1 == 2"),
    ],
)
def test_a_new_filter_value_changes_only_the_table(target, one, other):
    before, after = plan_of(kprobe=target, filter=one), plan_of(kprobe=target, filter=other)
    assert (before.bodies, before.arena, before.maps) == (after.bodies, after.arena, after.maps)
    assert before.filter_table != after.filter_table


def test_a_cgroup_is_named_once_for_all_clauses():
    """The verifier gives up on a copy of that code for each."""
    [body] = plan_of(kprobe="vfs_write", filter=", ".join(f"unit != u{n}, cgroup != c{n}" for n in range(32))).bodies
    assert body.count("CGROUP_NAMES(") == 1


def test_a_path_that_is_cut_short_cannot_pass_for_a_constant():
    """With its leading slash, this constant would fill 256 bytes."""
    made = plan_of(kprobe="vfs_write", labels={"c": {"value": "cgroup", "map": {"x" * 254: "mine"}}})
    assert made.arena.metrics[0].slots.key.format.startswith("=320s")


def test_starts_that_are_keyed_by_cpu_get_room_by_the_number_of_cpus():
    def room(key):
        made = plan_of(kprobe="vfs_write", latency={"key": [key], "until": {"kretprobe": "vfs_write"}})
        return made.maps[MapId.PENDING].entries

    assert facts().cpu_count <= room("cpu") < room("pid") == 10240


def test_what_is_read_at_the_end_is_asked_of_the_end():
    probe = "{uprobe: '/a:f', labels: {a: arg0, b: exit(arg1), c: retval}, latency: {until: {uprobe: '/a:g'}}}"
    start, end = hook_uses(load_text(f"probes: {{p: {probe}}}").probes[0])
    assert (start.at_return, "retval" in start.terms, "arg0" in start.terms) == (False, False, True)
    assert (end.at_return, end.terms) == (True, {"arg1", "retval"})


def test_prefixes_in_conditionals_do_not_count_as_searches():
    labels = {f"l{n}": f'(1 if comm ~ "a{n}*" else 0) + (2 if comm ~ "b{n}*" else 0)' for n in range(9)}
    assert len(plan_of(kprobe="vfs_write", labels=labels).arena.metrics[0].slots.key.columns) == 9


@pytest.mark.parametrize("label", ["args.file.f_flags", "arg0.f_flags"])
def test_a_wide_glob_reads_arguments_with_their_types(label):
    names = [
        f"vfs_{each}"
        for each in ["read", "write", "fsync", "fsync_range", "llseek", "fallocate", "iter_read", "iter_write"]
    ]
    symbols = "".join(f"{0xFFFFFFFF81000000 + 256 * n:x} T {name}\n" for n, name in enumerate(names))
    changes = ("proc/kallsyms", symbols), ("sys/kernel/tracing/available_filter_functions", "\n".join(names))
    assert len(plan_of(changes=changes, kprobe="vfs_*", labels=[label]).sites) == len(names) >= WIDE_GLOB


def test_a_negative_range_of_a_register_without_a_type_is_refused():
    with pytest.raises(ProbeError, match="depends on its width"):
        plan_of(kprobe="cloned", labels={"n": {"value": "arg0", "map": {f"-1..{2**63}": "some"}}})


def test_sites_share_a_sum_whatever_its_width():
    assert len(plan_of(kprobe=["vfs_write", "ksys_dup3"], sum="arg2").groups) == 2


def test_an_end_may_not_depend_on_which_start_it_closes():
    until = {"until": {"kprobe": "vfs_read"}}
    assert plan_of(kprobe=["vfs_write", "do_mmap"], labels=["pid"], latency=until)
    with pytest.raises(ProbeError, match="differ between vfs_write and ksys_dup3"):
        plan_of(kprobe=["vfs_write", "ksys_dup3"], labels={"n": "arg2 + latency >> 1 & 1"}, latency=until)


def test_only_a_machine_that_reorders_loads_pays_for_their_order():
    def ands_with_zero(machine):
        [built] = Builder(Cache(None)).build([plan_of(machine, kprobe="vfs_write", labels=["pid"])])
        [code] = (each.code for each in built.code.values())
        return sum(code[at] == 0x57 and code[at + 4 : at + 8] == bytes(4) for at in range(0, len(code), 8))

    assert (ands_with_zero("x86_64"), ands_with_zero("aarch64")) == (0, 3)


class FactsWithCopies(Facts):
    """Recorded facts, in which these other files go by a binary's path too."""

    def __init__(self, others):
        super().__init__(facts(changes=(("sys/bus/event_source/devices/uprobe/type", "7"),)).root)
        self._others = [str(path) for path in others]

    def copies(self, path, replaced=True):
        return distinct([path], self._others)


def test_a_copy_of_a_binary_that_does_not_fit_is_skipped(tmp_path):
    notes = {
        "host": "2(a, b, n, n)",
        "fewer": "1(a, b, n)",
        "unsigned": "2(a, b, n, n + 1UL)",
        "same": "3(a, b, 1, n, 2)",
    }
    for name, note in notes.items():
        source = f"#include <sys/sdt.h>\nint main(int n) {{ STAP_PROBE{note}; }}"
        subprocess.run(["gcc", "-w", "-xc", "-o", tmp_path / name, "-"], input=source.encode(), check=True)

    def planned(path, *others):
        probe = {"usdt": f"{tmp_path / path}:a:b", "labels": ["arg1"]}
        [spec] = load_text(json.dumps({"probes": {"p": probe}})).probes
        return plan(spec, FactsWithCopies(tmp_path / other for other in others))

    made = planned("host", "fewer", "unsigned", "same")
    assert [group.optional for group in made.groups] == [False, True]
    [warning] = made.warnings
    assert "fewer (a:b has no arg1)" in warning and "unsigned (the types that this probe reads differ" in warning
    assert len(planned("only-in-containers", "fewer", "same").groups) == 1
    with pytest.raises(ProbeError, match="has no arg1"):
        planned("fewer", "host")


def test_a_probe_with_no_room_for_long_labels_gets_short_ones():
    def room(strings, **options):
        made = plan_of(kprobe="vfs_write", labels={f"s{n}": f"str(arg1 + {n})" for n in range(strings)}, **options)
        return made.arena.metrics[0].slots.key.format.partition("s")[0]

    four, five = ({f"m{n}": {"sum": "pid"} for n in range(count)} for count in (4, 5))
    assert (room(1, max_series=350_000), room(1, max_series=500_000)) == ("=256", "=64")
    assert (room(16, metrics=four), room(16, metrics=five)) == ("=256", "=64")
