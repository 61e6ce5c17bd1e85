"""Whatever is wrong inside an object fails its probe alone, with a cause and no traceback."""

import contextlib
import json
import os
import random
import re

import pytest

from perfbpfd.base.children.process import python_command
from perfbpfd.base.errors import Reason
from perfbpfd.base.memfd import create_memfd
from perfbpfd.compiling.loaders.objects import relocation
from perfbpfd.host.elf.libelf import ElfFile
from tests.native.test_objects import COUNTER, LAYOUTS, USDT
from tests.support.daemon import cli
from tests.support.objects import object_from
from tests.support.workloads import run

WITH_SLOTS = """
struct record { __u64 n; char text[8]; };
struct inner { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u64); }
    counts SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 2); __type(key, __u32);
         __array(values, struct inner); } outer SEC(".maps") = {.values = {&counts}};
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(value, struct record); } out SEC(".maps");
SEC("uprobe") int BPF_KPROBE(second, long n)
{
    struct record record = {n, "abc"};
    void *inner = bpf_map_lookup_elem(&outer, &(__u32){0});
    if (inner)
        add_to(inner, &(__u32){0}, 1);
    return bpf_perf_event_output(ctx, &out, BPF_F_CURRENT_CPU, &record, n & 15);
}
struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 4); __type(key, __u32);
         __array(values, int(void *)); } next SEC(".maps") = {.values = {[3] = (void *)second}};
SEC("uprobe/TARGET:call") int first(void *ctx) { bpf_tail_call(ctx, &next, 3); return 0; }
"""
# Each object's source, and the options of its probe.
SAMPLES = [
    (LAYOUTS, "constants: {is_on: true, steps: [1, 2]}, metrics: {counts: {}, spreads: {value: total}, first: {}}"),
    (WITH_SLOTS, "metrics: {counts: {}}"),
    (USDT, ""),
]
COPIES_OF_EACH = 4


def sections_of(content):
    """The places of each section's bytes and of their headers, without the debugging data that nothing reads."""
    with contextlib.ExitStack() as stack:
        os.write(fd := create_memfd("object"), content)
        file = ElfFile(fd)
        stack.callback(file.close_descriptor)
        headers = [each.header for each in file.sections() if "debug" not in each.name and each.name != ".bss"]
        table = range(file.header().e_shoff, len(content))
    return [table, *(range(each.sh_offset, each.sh_offset + each.sh_size) for each in headers if each.sh_size)]


def with_flipped_bits(content, hook, rng):
    """The name of the hook stays, so that no other file is probed."""
    damaged = bytearray(content)
    for section in rng.choices(sections_of(content), k=rng.choice([1, 2, 4])):
        damaged[rng.choice(section)] ^= 1 << rng.randrange(8)
    for found in re.finditer(rb"[a-z]+/" + re.escape(os.fsencode(hook)) + rb":", content):
        damaged[found.start() : found.end()] = found[0]
    return damaged


def test_flipped_bits_fail_one_probe_in_run_reload_and_check(start, configure, target, tmp_path):
    rng = random.Random(1)
    samples = [
        (object_from(tmp_path, f"sample{n}", source.replace("TARGET", str(target))).read_bytes(), options)
        for n, (source, options) in enumerate(SAMPLES)
    ]

    def damaged_probes(prefix):
        for n, (content, options) in enumerate(samples * COPIES_OF_EACH):
            (tmp_path / f"{prefix}{n}.bpf.o").write_bytes(with_flipped_bits(content, target, rng))
            yield f"{prefix}{n}: {{program: {{file: {prefix}{n}.bpf.o, {options}}}}}\n"

    sound = 'sound: {uprobe: "TARGET:call"}\n'
    daemon = start(sound + "".join(damaged_probes("first")))
    run(target, "count", 3)
    reloaded = daemon.reload(configure(sound + "".join(damaged_probes("second"))))
    run(target, "count", 4)
    assert (reloaded.returncode, daemon.scrape().value("sound_total")) == (0, 7)
    daemon.write(configure("".join(damaged_probes("third"))))
    checked = cli("check", "--json", "--config", daemon.config)
    reasons = [each.get("reason") for each in json.loads(checked.stdout)["probes"]]
    assert Reason.COMPILE in reasons and Reason.INTERNAL not in reasons
    assert "may be damaged" in daemon.log
    assert not re.search("Traceback|internal error", daemon.log + checked.stderr)


def patched(content, old, new):
    assert old in content
    return content.replace(old, new)


def test_damage_that_libbpf_lets_pass_has_its_cause(engine, configure, target, tmp_path):
    source = """
        struct key { __u32 field; };
        MAP(counts, HASH, struct key, __u64, 4);
        SEC("uprobe/TARGET:call") int f(void *ctx) { add_to(&counts, &(struct key){1}, 0x1122334455667788); return 0; }
    """.replace("TARGET", str(target))
    content = object_from(tmp_path, "sound", source).read_bytes()
    constant = content.index(bytes.fromhex("8877665500000000"))
    as_a_map = bytearray(content)
    as_a_map[constant - 3] |= 0x10
    # Only the size and the kind of this symbol make it a function, in a section that has no code.
    stray = 'asm(".pushsection stray, \\"a\\"; .type g, @function; g: .quad 0; .size g, 8; .popsection");'
    cases = {
        "map": (as_a_map, "uses a map that it does not have"),
        "label": (patched(content, b"\0field\0", b"\0fi\xe9ld\0"), "cannot be the name of a label"),
        "symbol": (object_from(tmp_path, "stray", stray + source).read_bytes(), "wrong symbol for the program g"),
    }
    for name, (damaged, _) in cases.items():
        (tmp_path / f"{name}.bpf.o").write_bytes(damaged)
    probes = (f"{name}: {{program: {{file: {tmp_path}/{name}.bpf.o, metrics: {{counts: {{}}}}}}}}" for name in cases)
    engine.apply(configure("\n".join(probes)))
    assert {view.spec.name: view.cause for view in engine.views() if cases[view.spec.name][1] not in view.cause} == {}


@pytest.mark.parametrize(("deaths", "reason"), [(1, Reason.NONE), (2, Reason.RESOURCES)])
def test_a_child_that_is_killed_is_no_sign_of_damage(engine, configure, target, tmp_path, monkeypatch, deaths, reason):
    path = object_from(tmp_path, "own", COUNTER.replace("TARGET", str(target)))
    config, dying = (
        configure(f"own: {{program: {{file: {path}}}}}"),
        iter(["import os; os.kill(os.getpid(), 9); "] * deaths),
    )
    monkeypatch.setattr(relocation, "python_command", lambda statements: python_command(next(dying, "") + statements))
    engine.apply(config)
    assert [view.reason for view in engine.views()] == [reason]
    engine.apply(config)
    assert [view.reason for view in engine.views()] == [Reason.NONE]
