"""How captured values print. tests/native/test_expressions.py has each decoder on a real kernel."""

import itertools
import random

import pytest

from perfbpfd.host.kernel_addresses import AddressTable
from perfbpfd.outputs.cli.targets import config_of
from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.decoders.plain import enum_printer
from perfbpfd.probes.decoders.syscall_name import table
from perfbpfd.running.engine.throttle import Backoff

ID, POD = "ab" * 32, "0f8e2d1c-3b4a-4c5d-9e6f-7a8b9c0d1e2f"


@pytest.mark.parametrize(
    ("path", "unit", "container", "pod"),
    [
        ("/", "", "", ""),
        ("/myservice", "", "", ""),
        ("/system.slice/_io.podman.service", "io.podman.service", "", ""),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/x.scope", "user@1000.service", "", ""),
        (f"/system.slice/docker-{ID}.scope", f"docker-{ID}.scope", ID, ""),
        (f"/docker/{ID}/init", "", ID, ""),
        (f"/kubepods/besteffort/pod{POD}/{ID}", "", ID, POD),
        (f"/machine.slice/libpod-conmon-{ID}.scope", f"libpod-conmon-{ID}.scope", "", ""),
    ],
)
def test_owners(path, unit, container, pod):
    assert [decoders()[name].printer.part(path) for name in ("unit", "container_id", "pod_uid")] == [
        unit,
        container,
        pod,
    ]


def test_an_enum_loses_the_prefix_that_most_names_share():
    names = ("SKB_NOT_DROPPED_YET", *(f"SKB_DROP_REASON_{name}" for name in ("A", "NO_SOCKET", "TCP_A", "TCP_B")))
    printer = enum_printer(tuple((name, n) for n, name in enumerate(names)))
    assert [printer.show(n, None) for n in (0, 2, 3, 99)] == ["SKB_NOT_DROPPED_YET", "NO_SOCKET", "TCP_A", "99"]
    assert printer.constant("NO_SOCKET") == printer.constant("SKB_DROP_REASON_NO_SOCKET") == 2


def test_system_call_numbers():
    assert [table("x86_64")[n] for n in (0, 110, 321, 435)] == ["read", "getppid", "bpf", "clone3"]
    assert [table("aarch64")[n] for n in (63, 173, 280, 435)] == ["read", "getppid", "bpf", "clone3"]


def test_addresses_resolve_to_the_function_that_holds_them():
    text = b"""ffffffff81000000 T first
ffffffff81000000 T alias
ffffffff81000100 t second
ffffffff81000200 D data
ffffffffc0002000 t late\t[one]
ffffffffc0001000 t early\t[two]
ffffffffc0003000 t bpf_prog_x\t[bpf]
"""
    offsets = (0x80FFFFFF, 0x810000FF, 0x81000100, 0x81000201, 0xC0001FFF, 0xC0002000, 0xC0003001)
    found = (AddressTable(text).function(0xFFFFFFFF00000000 + offset) for offset in offsets)
    assert [each and each.name for each in found] == [None, "first", "second", None, "early", "late", None]


def test_in_a_long_table_each_address_gets_the_first_name_of_the_last_symbol_below_it():
    rng, base = random.Random(5), 0xFFFFFFFF81000000
    addresses = list(itertools.accumulate(rng.choice((0, 0, 0, 1, 16, 300)) for _ in range(3000)))
    names = [f"f{n}" + "x" * rng.choice((0, 5, 400)) for n in range(len(addresses))]
    table = AddressTable(
        "".join(f"{base + at:x} t {name}\n" for at, name in zip(addresses, names, strict=True)).encode()
    )
    for wanted in (*addresses, *(rng.randint(addresses[0], addresses[-1]) for _ in range(300))):
        below = max(at for at in addresses if at <= wanted)
        assert table.function(base + wanted).name == names[addresses.index(below)]


def test_top_names_labels_after_what_they_read():
    by = ["ntohs(args.sk.__sk_common.skc_dport)", "arg0.as(int) & 0xff", "comm", "task.comm"]
    assert [label.name for label in config_of(["kprobe:tcp_*"], None, by, None, {}).probes[0].labels] == [
        "function",
        "skc_dport",
        "arg0",
        "comm",
        "by4",
    ]


def test_a_probe_that_stays_hot_rests_ever_longer():
    throttle, pauses = Backoff(), []
    for calm in (1, 1, 1, 100):
        throttle.suspend(throttle.resume_at + calm)
        pauses.append(throttle.pause)
    assert pauses == [5, 10, 20, 5]


def test_a_filter_on_the_command_line_narrows_a_bundled_probes_own():
    def filter_of(target, filter_):
        return config_of([target], None, (), filter_, {}).probes[0].hooks[0].filter

    given = filter_of("kprobe:vfs_read", "comm == a || pid == 1")
    assert filter_of("failed_opens", "comm == a || pid == 1") == filter_of("failed_opens", None) + given
    assert filter_of("forks", "comm == a || pid == 1") == given


def test_top_gives_each_target_a_probe_of_its_own():
    probes = config_of([f"uprobe:lib{each}:malloc" for each in "abcd"], None, (), None, {}).probes
    assert [each.name for each in probes] == ["malloc", "uprobe_malloc", "uprobe_malloc_2", "uprobe_malloc_3"]
