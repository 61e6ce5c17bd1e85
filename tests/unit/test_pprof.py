"""What Parca and Pyroscope demand of a profile in pprof's format."""

import gzip
from collections import defaultdict

import pytest

from perfbpfd.outputs.export.profile import KERNEL_FILE, Frame
from perfbpfd.outputs.export.profile_formats import FORMATS
from perfbpfd.probes.config.load import load_text
from perfbpfd.reading.readers.profile import cpu_period
from tests.support.stack_tables import profile_of

SAMPLE_TYPE, SAMPLE, MAPPING, LOCATION, FUNCTION, STRING, PERIOD_TYPE, PERIOD = 1, 2, 3, 4, 5, 6, 11, 12


def varint(data, position):
    value = shift = 0
    while data[position] & 0x80:
        value, shift, position = value | (data[position] & 0x7F) << shift, shift + 7, position + 1
    return value | data[position] << shift, position + 1


def varints(data):
    position = 0
    while position < len(data):
        value, position = varint(data, position)
        yield value


def fields(data):
    """The values of each field of a message, by its number."""
    found, position = defaultdict(list), 0
    while position < len(data):
        tag, position = varint(data, position)
        value, position = varint(data, position)
        if tag & 7 == 2:
            value, position = data[position : position + value], position + value
        found[tag >> 3].append(value)
    return found


class Decoded:
    def __init__(self, profile, format_=FORMATS["pprof"]):
        self.plain = gzip.decompress(format_.encode(format_.tree(profile)).gzipped)
        self.fields = fields(self.plain)
        self.strings = [each.decode() for each in self.fields[STRING]]

    def table(self, field):
        return [{number: values[0] for number, values in fields(each).items()} for each in self.fields[field]]

    def types(self, field):
        return [f"{self.strings[each[1]]}/{self.strings[each[2]]}" for each in self.table(field)]

    def place(self, location_id):
        """A location's name, source and line. Like Parca, this takes an id for a position."""
        line = fields(self.table(LOCATION)[location_id - 1][4])
        function = self.table(FUNCTION)[line[1][0] - 1]
        return self.strings[function[2]], self.strings[function[4]], line[2][0]

    def samples(self):
        """The ids of each sample's locations, from the root, and its values."""
        return [(list(varints(each[1]))[::-1], list(varints(each[2]))) for each in self.table(SAMPLE)]


def test_ids_are_in_order_and_lines_share_their_function():
    start, read = Frame("start", "/lib/libc.so.6", 8), Frame("read", KERNEL_FILE)
    stacks = [
        (start, Frame("f", "/bin/x", 16, source="a.c", line=3), read),
        (start, Frame("f", "/bin/x", 16, source="a.c", line=4), Frame("f", source="b.py", line=9)),
    ]
    decoded = Decoded(profile_of({((), frames): 1 for frames in stacks}))
    for field, count in (MAPPING, 3), (LOCATION, 5), (FUNCTION, 4):
        assert [each[1] for each in decoded.table(field)] == list(range(1, count + 1))
    assert [[decoded.place(each) for each in ids] for ids, _ in decoded.samples()] == [
        [(frame.name, frame.source, frame.line) for frame in frames] for frames in stacks
    ]
    has_lines = [(decoded.strings[each[5]], each[8], each[9]) for each in decoded.table(MAPPING)]
    assert has_lines[0] == ("/bin/x", 1, 1) and set(has_lines[1:]) == {(KERNEL_FILE, 0, 0), (start.file, 0, 0)}


def test_only_a_cpu_profile_has_a_type_of_cpu_time():
    counted = {((), (Frame("f"),)): 3}
    cpu = Decoded(profile_of(counted, cpu_period=1000))
    assert cpu.types(SAMPLE_TYPE) == ["samples/count", "cpu/nanoseconds"]
    assert (cpu.types(PERIOD_TYPE), cpu.fields[PERIOD]) == (["cpu/nanoseconds"], [1000])
    assert cpu.samples() == [([1], [3, 3000])]
    other = Decoded(profile_of(counted, probe="off_cpu"))
    assert other.types(SAMPLE_TYPE) == other.types(PERIOD_TYPE) == ["off_CPU/count"]
    assert (other.samples(), other.fields[PERIOD]) == ([([1], [3])], [1])


@pytest.mark.parametrize(
    ("options", "period"),
    [
        ("perf_event: cpu-clock", 10_101_010),
        ("perf_event: {event: task-clock, period: 2000000}, sample: 10", 2_000_000),
        ("perf_event: {event: cpu-clock, period: 1}", 10_000),
        ("perf_event: cycles", 0),
        ("perf_event: [cpu-clock, task-clock]", 0),
        ("perf_event: cpu-clock, sum: pid", 0),
        ("any: [{perf_event: cpu-clock}, {perf_event: {event: cpu-clock, frequency: 5}}]", 0),
        ("kprobe: f", 0),
    ],
)
def test_a_probe_is_a_cpu_profile_if_it_counts_the_samples_of_one_clock(options, period):
    [spec] = load_text(f"probes: {{p: {{{options}, profile: kernel}}}}").probes
    assert cpu_period(spec) == period


def test_of_the_bundled_probes_cpu_profile_has_a_period_and_off_cpu_has_none():
    periods = {spec.name: cpu_period(spec) for spec in load_text("include: [cpu_profile, off_cpu]").probes}
    assert periods == {"cpu_profile": 10**9 // 19, "off_cpu": 0}


def test_pyroscope_gets_no_more_samples_or_frames_than_it_takes():
    wide = {((), (Frame(f"f{number // 128}"), Frame(f"g{number % 128}"))): 1 for number in range(16_384)}
    deep = {((), (Frame("deep"),) * depth): 10 for depth in (1000, 1001, 1088)}
    decoded = Decoded(profile_of(wide | deep), FORMATS["pyroscope"])
    samples = decoded.samples()
    assert len(samples) == 16_000 and sum(values[0] for _, values in samples) == 16_384 + 30
    [(deepest, values)] = [(ids, values) for ids, values in samples if len(ids) > 2]
    assert (len(deepest), decoded.place(deepest[-1])[0], values) == (1000, "[merged]", [30])


def test_pyroscope_gets_no_more_bytes_than_it_takes_at_once():
    counted = {((), (Frame(f"{number:010000}"),)): 1 for number in range(300)}
    decoded = Decoded(profile_of(counted), FORMATS["pyroscope"])
    assert 1_500_000 < len(decoded.plain) <= 2_000_000
    assert sum(values[0] for _, values in decoded.samples()) == 300
