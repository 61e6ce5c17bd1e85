"""`max_memory` holds before the kernel allocates anything for a user's program."""

import contextlib
import re
import threading
from pathlib import Path

import psutil
import pytest

from perfbpfd.base.errors import Reason
from perfbpfd.kernel import bpf, cpus
from perfbpfd.kernel.map_sizes import map_bytes
from tests.support.objects import object_from
from tests.support.workloads import run

HOOK = '__u64 calls; SEC("uprobe/TARGET:call") int f(void *ctx) { ADD(calls, 1); return 0; }'


def declared(name, kind, entries, more="__type(key, __u32); __type(value, __u32);"):
    return (
        f'struct {{ __uint(type, BPF_MAP_TYPE_{kind}); __uint(max_entries, {entries}); {more} }} {name} SEC(".maps");'
    )


def holding(inner):
    return f"__type(key, __u32); __array(values, struct {{ __uint(type, BPF_MAP_TYPE_ARRAY); {inner} }});"


SMALL_INNER = holding("__uint(max_entries, 1); __type(key, __u32); __type(value, __u32);")
# Each takes 512 MiB or more.
OBJECTS = {
    "array": "MAP(big, ARRAY, __u32, __u64, 1 << 26);",
    "per_cpu": "MAP(big, PERCPU_ARRAY, __u32, __u64, 1 << 26);",
    "value": "struct huge { char bytes[1 << 28]; }; MAP(a, ARRAY, __u32, struct huge, 1);"
    "MAP(b, ARRAY, __u32, struct huge, 1);",
    "bss": "__u64 a[1 << 25], b[1 << 25];",
    "ring": declared("big", "RINGBUF", "1 << 29", ""),
    "stacks": declared("big", "STACK_TRACE", "1 << 19", "__uint(key_size, 4); __uint(value_size, 1016);"),
    "programs": declared("big", "PROG_ARRAY", "1 << 26"),
    "outer": declared("big", "HASH_OF_MAPS", "1 << 23", SMALL_INNER),
    "inner": declared(
        "big", "ARRAY_OF_MAPS", 1, holding("__uint(max_entries, 1 << 26); __type(key, __u32); __type(value, __u64);")
    ),
}
TABLES = {"bcc_array": "BPF_ARRAY(big, u64, 1 << 26);", "bcc_hash": "BPF_HASH(big, u64, u64, 1 << 23);"}


def sizes_of_childrens_maps():
    """The bytes that the kernel has charged for each map that a child of this process has open."""
    for child in psutil.Process().children():
        for path in Path(f"/proc/{child.pid}/fdinfo").iterdir():
            yield from map(int, re.findall(r"map_type:.*memlock:\s*(\d+)", path.read_text(), re.DOTALL))


def test_large_maps_are_refused_without_being_created(engine, configure, target, tmp_path):
    programs = {
        name: f"file: {object_from(tmp_path, name, text + HOOK.replace('TARGET', str(target)))}"
        for name, text in OBJECTS.items()
    }
    for name, text in TABLES.items():
        (tmp_path / f"{name}.c").write_text(text + "\nint f(void *ctx) { return 0; }")
        programs[name] = f'file: {tmp_path}/{name}.c, attach: {{f: {{uprobe: "TARGET:call"}}}}'
    probes = "\n".join(f"{name}: {{program: {{{options}}}}}" for name, options in programs.items())
    sizes, is_done = [], threading.Event()

    def watch():
        while not is_done.wait(0.001):
            # A child may end at any moment.
            with contextlib.suppress(OSError, psutil.Error):
                sizes.extend(sizes_of_childrens_maps())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        engine.apply(configure(probes, top="max_memory: 256MiB"))
    finally:
        is_done.set()
        watcher.join()
    assert {view.spec.name: view.reason for view in engine.views()} == dict.fromkeys(programs, Reason.LIMIT)
    assert 0 < max(sizes) < 16 << 20


def test_large_values_and_sections_keep_their_content(engine, scrape, configure, target, tmp_path):
    source = """
        struct wide { __u64 calls; char rest[100000]; };
        MAP(wide, ARRAY, __u32, struct wide, 1);
        __u64 zeros[20000], counted, ones[20000] = {[19999] = 1}, from_forty = 40;
        SEC("uprobe/TARGET:call") int f(void *ctx)
        {
            __u32 zero = 0;
            struct wide *value = bpf_map_lookup_elem(&wide, &zero);
            if (value)
                value->calls++;
            ADD(counted, ones[19999] + zeros[19999]), ADD(from_forty, 1);
            return 0;
        }
    """
    path = object_from(tmp_path, "own", source.replace("TARGET", str(target)))
    metrics = "{wide: {value: calls}, counted: {}, from_forty: {}}"
    engine.apply(configure(f"own: {{program: {{file: {path}, metrics: {metrics}}}}}"))
    run(target, "count", 3)
    assert [scrape().value(f"own_{name}_total") for name in ("wide", "counted", "from_forty")] == [3, 3, 43]


@pytest.mark.parametrize("kind", [bpf.MAP_ARRAY_OF_MAPS, bpf.MAP_HASH_OF_MAPS])
def test_a_map_of_maps_takes_no_more_than_its_estimate(kind):
    count, inner = len(cpus.possible()), bpf.MapSpec("inner", bpf.MAP_ARRAY, 4, 8, 100_000)
    spec = bpf.MapSpec("outer", kind, 4, 4, 100_000, companion=inner)
    with (
        bpf.Map.create(inner, count).handle as model,
        bpf.Map.create(spec, count, inner_map_fd=model.fd).handle as outer,
    ):
        assert bpf.charged_memory(model) + bpf.charged_memory(outer) <= map_bytes(spec, count)
