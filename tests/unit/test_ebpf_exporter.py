"""ebpf_exporter's file, its decoders and the text of its bounds."""

import os
import struct
from types import SimpleNamespace

import pytest

from perfbpfd.base.errors import ConfigError, Problem
from perfbpfd.host.kernel_addresses import AddressTable
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.ebpf_exporter import patterns
from perfbpfd.probes.ebpf_exporter.buckets import as_in_go, buckets
from perfbpfd.probes.ebpf_exporter.decoders import DECODERS
from perfbpfd.probes.ebpf_exporter.sections import sampled_event
from perfbpfd.probes.ebpf_exporter.spec import Decoder
from perfbpfd.probes.sources.perf_event import numbered_event

SYMBOLS = AddressTable(b"ffffffff81000000 T first\nffffffff81000100 D data\nffffffffc0000000 t inside\t[mod]\n")
NAMES = SimpleNamespace(
    nearest_symbols=lambda addresses: list(map(SYMBOLS.nearest, addresses)),
    device=lambda *number: {(259, 300): "nvme0n1"}.get(number),
    interface={1: "lo"}.get,
    cgroup={1: "/", 7: "/system.slice"}.get,
)


def words(*numbers):
    return struct.pack(f"={len(numbers)}Q", *numbers)


@pytest.mark.parametrize(
    ("name", "raw", "text"),
    [
        ("uint", b"\xff\xff", "65535"),
        ("string", b"ab\0cd", "ab"),
        ("hex", b"\x01\xab", "01ab"),
        ("inet_ip", b"\x0a\0\0\x01", "10.0.0.1"),
        ("inet_ip", bytes(10) + b"\xff\xff\x0a\0\0\x01", "10.0.0.1"),
        ("inet_ip", bytes(12) + b"\x0a\0\0\x01", "::a00:1"),
        ("inet_ip", b"\x01\x02", "?0102"),
        ("dname", b"\x03www\x02uk", "www.uk"),
        ("dname", b"\x02uk\0\0", "uk.."),
        ("dname", b"", "."),
        ("dname", b"\x05uk", "\x05uk"),
        ("ksym", words(0xFFFFFFFF81000100), "data"),
        ("ksym", words(0xFFFFFFFFC0000000), "inside\t[mod]"),
        ("ksym", words(0xFFFFFFFF81000001), "unknown_addr:0xffffffff81000001"),
        ("kstack", words(0xFFFFFFFF81000001, 5, 0xFFFFFFFFC0000009, 0, 9), "first\n??\ninside\t[mod]"),
        ("majorminor", words(os.makedev(259, 300)), "nvme0n1"),
        ("majorminor", words(os.makedev(8, 1)), "unknown:8:1"),
        ("ifname", words(1), "lo"),
        ("ifname", words(9), "unknown:9"),
        ("cgroup", b"1", "/sys/fs/cgroup"),
        ("cgroup", b"7", "/sys/fs/cgroup/system.slice"),
        ("cgroup", b"8", "unknown_cgroup_id:8"),
        ("errno", b"32", "EPIPE"),
        ("errno", b"11", "EAGAIN"),
        ("errno", b"512", "unknown:512"),
        ("syscall", b"1" if MACHINE == "x86_64" else b"64", "write"),
        ("syscall", b"9999", "unknown_syscall:9999"),
        ("static_map", b"1", "empty mapping"),
        ("pci_vendor", b"%d" % 0x8086, "Intel Corporation"),
        ("pci_vendor", b"%d" % 0xFFFD, "XenSource, Inc."),
        ("pci_vendor", b"%d" % 0x0002, "unknown pci vendor: 0x02"),
        ("pci_device", b"%d" % 0x1AF41000, "Virtio network device"),
        ("pci_device", b"%d" % 0x1AF4FFFE, "unknown pci device: 0x1af4fffe"),
        ("pci_class", b"2", "Network controller"),
        ("pci_class", b"%d" % 0xEE, "unknown pci class: 0xee"),
        ("pci_subclass", b"%d" % 0x0200, "Ethernet controller"),
        ("pci_subclass", b"%d" % 0x02EE, "unknown pci subclass: 0xee (class 0x02)"),
        ("pci_subclass", b"%d" % 0xEE00, "unknown pci class: 0xee"),
    ],
)
def test_decoders(name, raw, text):
    assert DECODERS[name](raw, Decoder(name), NAMES) == text.encode()


@pytest.mark.parametrize(("name", "raw"), [("uint", bytes(3)), ("errno", b"-2"), ("ksym", bytes(4)), ("cgroup", b"")])
def test_bytes_that_a_decoder_cannot_take(name, raw):
    with pytest.raises(ValueError, match=r"bytes|decimal"):
        DECODERS[name](raw, Decoder(name), NAMES)


@pytest.mark.parametrize(
    ("regexps", "raw", "result"),
    [
        (["^(a)(b)", "b+"], b"abbc", b"bb"),
        (["^kworker/(.*):"], b"kworker/u4:1", b"u4"),
        (["^a(x)?"], b"ab", b""),
        (["a$"], b"a\n", None),
        (["(?m)a$"], b"a\nb", b"a"),
        ([r"(?<n>[[:digit:]$]+)\z"], b"a1$2", b"1$2"),
        ([r"\Qa.b\E"], b"axb", None),
        ([r"\d"], "٣".encode(), None),
    ],
)
def test_regexps_mean_what_they_do_in_go(regexps, raw, result):
    assert DECODERS["regexp"](raw, Decoder("regexp", regexps=tuple(regexps)), NAMES) == result


@pytest.mark.parametrize("pattern", [r"\pL", "(", "[[:^alpha:]]"])
def test_a_regexp_that_would_mean_something_else_is_refused(pattern):
    with pytest.raises(Problem, match="cannot use the regexp"):
        patterns.compiled(pattern)


@pytest.mark.parametrize(
    ("type_", "slots", "multiplier", "texts"),
    [
        ("exp2", [0, 4, 7, 20], 1e-06, "1e-06 1.6e-05 0.000128 1.048576"),
        ("exp2", [0, 19, 20, 70], 1.0, "1 524288 1.048576e+06 1.1805916207174113e+21"),
        ("exp2zero", [0, 1, 2], 1.0, "0 1 2"),
        ("linear", [0, 2, 3], 0.1, "0 0.2 0.30000000000000004"),
        ("fixed", [2, 2000, 20000], 50.0, "100 100000 1e+06"),
    ],
)
def test_bounds_are_printed_as_go_does(type_, slots, multiplier, texts):
    assert " ".join(map(as_in_go, buckets(type_, slots, multiplier).bounds)) == texts


def test_sampled_events():
    assert numbered_event(*sampled_event("perf_event/type=0,config=3,frequency=1")) == "cache-misses/freq=1/"
    assert numbered_event(*sampled_event("perf_event/type=3,config=65536,frequency=9")) == "3:65536/freq=9/"


LABEL = "{name: a, size: 4, decoders: [{name: uint}]}"
HISTOGRAM = f"metrics:\n  histograms:\n    - {{name: h, help: x, labels: [{LABEL}], "


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("programs: []", "theirs.yaml:1: .*no counters or histograms"),
        ("metrics: [", "theirs.yaml:.*not valid YAML"),
        ("metrics:\n  counters:\n    - name: c", 'theirs.yaml:3: .*"help" is missing'),
        (f"metrics: {{counters: [{{name: c, help: x, labels: [{LABEL}, {LABEL}]}}]}}", "repeated or reserved"),
        ("metrics: {counters: [{name: c, help: x}, {name: c, help: x}]}", "collides"),
        (HISTOGRAM.replace("uint", "unit") + "bucket_type: exp2, bucket_max: 2}", "did you mean uint"),
        (HISTOGRAM + "bucket_type: exp2}", "theirs.yaml:3: .*has 1 buckets"),
        (HISTOGRAM + "bucket_type: linear, bucket_max: 1000000000000}", "the limit is 1,000"),
        (HISTOGRAM + "bucket_type: exp2, bucket_min: 1020, bucket_max: 1030}", "past any number"),
        (HISTOGRAM + "bucket_type: fixed, bucket_keys: [2, 1]}", "do not rise"),
    ],
)
def test_a_wrong_file_is_reported_at_its_line(tmp_path, text, complaint):
    (tmp_path / "theirs.yaml").write_text(text)
    (tmp_path / "theirs.bpf.o").touch()
    with pytest.raises(ConfigError, match=f"(?s){complaint}"):
        load_text(f"probes: {{p: {{ebpf_exporter: {tmp_path}/theirs.yaml}}}}")
