"""Targets and types, resolved against recorded facts."""

import pytest

from perfbpfd.base.errors import ProbeError
from perfbpfd.compiling.compiler.plan import Hook, Plan, SiteHooks
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.builder import Builder
from perfbpfd.compiling.loaders.cache import Cache
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.language.nodes import (
    ContextField,
    Literal,
    Load,
    Narrow,
    Operation,
    Operator,
    plus,
    shift_left,
    shift_right,
)
from perfbpfd.probes.sources.usdt_arguments import Argument
from tests.support.recorded import FILES, facts, plan_of

X0, X1 = ContextField(0, 8), ContextField(8, 8)
RAX_TIMES_4 = Operation(Operator.MULTIPLY, ContextField(80, 8), Literal(4))


@pytest.mark.parametrize(
    ("target", "functions"),
    [
        ("vfs_write", ["vfs_write"]),
        ("vfs_*", ["vfs_read", "vfs_write"]),
        ("cloned", ["cloned", "cloned"]),
        ("both", ["both"]),
        ("tunnel:sender", ["sender"]),
        ("vfs_write+0x10", ["vfs_write+0x10"]),
        ("vfs_rcu_walk", ["vfs_rcu_walk"]),
        (["vfs_write", "alias_of_write"], ["vfs_write"]),
        ({"any": ["nothing", "vfs_twin", "vfs_read", "vfs_write"]}, ["vfs_read"]),
    ],
)
def test_sites(target, functions):
    assert [group.function for group in plan_of(kprobe=target).groups] == functions


@pytest.mark.parametrize(
    ("target", "reason", "words"),
    [
        ("vfs_wirte", "absent", "did you mean vfs_write"),
        ("vfs_write.cold", "absent", "no function"),
        ("__pfx_vfs_write", "absent", "no function"),
        ("pieces", "absent", "no function"),
        (["vfs_write", "nothing"], "absent", "nothing"),
        ("vfs_banned", "blacklisted", "blacklist"),
        ("vfs_quiet", "untraceable", "notrace"),
        ("sender", "ambiguous", "bridge:sender, tunnel:sender"),
        ("dummy_xmit", "module", "modprobe dummy"),
        ("other:anything", "module", "modprobe other"),
        ("tunnel:anything", "absent", "in tunnel"),
        ("slow:early", "module", "waiting for module slow"),
        ("inbuilt:anything", "absent", "in inbuilt"),
    ],
)
def test_refusals(target, reason, words):
    with pytest.raises(ProbeError) as raised:
        plan_of(kprobe=target)
    assert (raised.value.reason, words in str(raised.value)) == (reason, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sum": "args.cuont"}, "did you mean args.count?"),
        ({"labels": ["args.file.f_indoe"]}, "did you mean f_inode"),
        ({"labels": ["args.file.f_path"]}, "pick a field: mnt, dentry"),
        ({"labels": ["arg4"]}, "it is: ssize_t vfs_write(struct file *file"),
        ({"filter": "args.count > -1"}, "which is unsigned"),
        ({"filter": "comm == sixteen-letters-"}, "only the first 15 bytes"),
        ({"filter": "comm > a"}, "only ==, !=, ~ and !~"),
        ({"sum": "comm"}, "needs a number"),
        ({"kprobe": "cloned", "labels": ["args.x"]}, "need not be those of the source"),
        ({"kprobe": ["vfs_write", "ksys_dup3"], "labels": ["arg0"]}, "differ between vfs_write and ksys_dup3"),
    ],
)
def test_what_does_not_fit_the_types(options, words):
    with pytest.raises(ProbeError) as raised:
        plan_of(**{"kprobe": "vfs_write", **options})
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("path", "text", "remedy"),
    [
        ("proc/sys/kernel/ftrace_enabled", "0", "sysctl kernel.ftrace_enabled=1"),
        ("sys/kernel/security/lockdown", "none integrity [confidentiality]", "lockdown=integrity"),
        ("proc/self/mounts", "cgroup /sys/fs/cgroup/cpu cgroup rw 0 0", "unified_cgroup_hierarchy"),
    ],
)
def test_a_host_that_would_give_false_numbers_is_refused(path, text, remedy):
    with pytest.raises(ProbeError, match=remedy):
        plan_of(changes=((path, text),), kprobe="vfs_write", labels=["unit"])


def test_warnings():
    assert "go straight to both.isra.0" in plan_of(kprobe="both").skipped[0].what
    assert "go straight to vfs_read.part.0" in plan_of(kprobe="vfs_read").skipped[0].what
    assert "vfs_banned (blacklisted)" in plan_of(kprobe="vfs_*").warnings[0]


def test_a_kernel_that_does_not_tell_of_interrupts_refuses_a_bystanders_terms():
    with pytest.raises(ProbeError, match="bystander"):
        plan_of(tracepoint="tcp:tcp_retransmit_skb", labels=["unit"])


def test_a_return_is_taken_from_fexit_only_where_the_kernel_has_trampolines():
    def are_kprobes(function, changes):
        [group] = plan_of(changes=changes, kprobe=function, latency=None).groups
        return [hook.point.is_kprobe for hook in group.hooks]

    with_trampolines = (("proc/kallsyms", FILES["proc/kallsyms"] + "ffffffff82000000 T register_ftrace_direct\n"),)
    assert are_kprobes("vfs_write", with_trampolines) == [False, True]
    assert are_kprobes("vfs_write", ()) == are_kprobes("both.isra.0", with_trampolines) == [True, True]


def test_sampling_follows_sparse_cpus():
    made = plan_of(perf_event={"event": "cpu-clock", "frequency": 9})
    assert [group.hooks[0].point.identity for group in made.groups] == [f"cpu-clock/freq=9/{cpu}" for cpu in (0, 2, 3)]
    assert made.arena.metrics[0].per_cpu.count == 6


@pytest.mark.parametrize(
    ("machine", "third", "result", "seventh"),
    [("x86_64", 96, 80, "+ (u64)8;"), ("aarch64", 16, 0, "KNOWN_FIELD(u64, ctx, 48)")],
)
def test_calling_conventions(machine, third, result, seventh):
    at_return, at_entry = plan_of(machine, kprobe="vfs_write", sum="args.count", filter="retval > 0").groups[0].hooks
    assert f"KNOWN_FIELD(u64, ctx, {third})" in at_entry.body
    assert f"KNOWN_FIELD(u64, ctx, {result})" in at_return.body
    name = list(facts().btf().signature("do_mmap").parameters)[6][0]
    assert seventh in plan_of(machine, kprobe="do_mmap", labels=[f"args.{name}"]).bodies[0]


@pytest.mark.parametrize(
    ("machine", "text", "expected"),
    [
        ("x86_64", "-4@%r9d", Narrow(ContextField(64, 8), 4, signed=True)),
        ("x86_64", "8@-16(%rbp,%rax,4)", Load(Operation(Operator.ADD, plus(ContextField(32, 8), -16), RAX_TIMES_4), 8)),
        ("x86_64", "1@%ah", Narrow(shift_right(ContextField(80, 8), 8), 1, signed=False)),
        ("aarch64", "8@xzr", Literal(0)),
        ("aarch64", "8@[x0, x1, lsl 3]", Load(Operation(Operator.ADD, X0, shift_left(X1, 3)), 8)),
        ("aarch64", "8@[x0, w1, sxtw 2]", Load(Operation(Operator.ADD, X0, shift_left(Narrow(X1, 4, True), 2)), 8)),
        ("aarch64", "2@w3", Narrow(ContextField(24, 8), 2, signed=False)),
        ("aarch64", "-8@[sp, 12]", Load(plus(ContextField(248, 8), 12), 8)),
    ],
)
def test_usdt_operands(machine, text, expected):
    assert Argument(text, None, None, CONVENTIONS[machine]).read(None).node == expected


def test_compiling_needs_no_privilege_and_one_failure_stays_alone():
    good = plan_of(kprobe="vfs_write", labels=["unit", "comm"], latency=None, events=["args.buf"])
    hook = Hook(good.groups[0].hooks[0].point, "no C at all")
    bad = Plan(good.spec, (SiteHooks("f", "kprobe", "f", (hook,), False),), arena=good.arena)
    built, failed = Builder(Cache(None)).build([good, bad])
    assert isinstance(built, Build) and len(built.code) == 3
    assert failed.reason == "compile"
