"""A profile in pprof's format. The numbers of fields are those of its profile.proto.

Parca demands that the ids of mappings, locations and functions run 1, 2, 3 in the order in which they are written.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from perfbpfd.base.text import printable
from perfbpfd.outputs.export.call_tree import Detail
from perfbpfd.outputs.export.numbering import Numbering
from perfbpfd.outputs.export.profile import KERNEL_FILE, Frame, Profile
from perfbpfd.outputs.export.protobuf import nested, number, numbers

DETAIL = Detail(has_labels=True, has_lines=True, keys=tuple)

_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = 1, 2, 3, 4, 5, 6
_TIME, _DURATION, _PERIOD_TYPE, _PERIOD = 9, 10, 11, 12
# No true address is given. Each file lies at a multiple of this.
_ROOM_PER_FILE = 1 << 36
_LARGEST_WEIGHT = (1 << 63) - 1
_SAMPLES, _CPU_TIME = ("samples", "count"), ("cpu", "nanoseconds")


@dataclass
class _Mapping:
    """A file, and what is known of every one of its frames."""

    id: int
    has_functions: bool = True
    has_filenames: bool = True
    has_line_numbers: bool = True


def _types(profile: Profile, strings: Numbering[str]) -> Iterator[bytes]:
    """What the values of a sample are, and the period."""
    # Pyroscope files a profile as CPU time if the name of its sample type contains "cpu", in lower case.
    own_type = profile.probe.replace("cpu", "CPU"), profile.unit
    sample_types = [_SAMPLES, _CPU_TIME] if profile.cpu_period else [own_type]
    fields = [*((_SAMPLE_TYPE, each) for each in sample_types), (_PERIOD_TYPE, sample_types[-1])]
    for field, (name, unit) in fields:
        yield nested(field, number(1, strings[name]), number(2, strings[unit]))
    yield number(_PERIOD, profile.cpu_period or 1)


def _samples(profile: Profile, locations: Numbering[Frame], strings: Numbering[str]) -> Iterator[bytes]:
    for (labels, frames), weight in profile.weighted():
        values = [weight, weight * profile.cpu_period] if profile.cpu_period else [weight]
        pairs = zip(profile.labels, labels, strict=False)
        yield nested(
            _SAMPLE,
            numbers(1, map(locations.__getitem__, reversed(frames[:]))),
            numbers(2, (min(value, _LARGEST_WEIGHT) for value in values)),
            *(nested(3, number(1, strings[name]), number(2, strings[value])) for name, value in pairs if value),
        )


def _mappings(frames: Iterable[Frame]) -> dict[tuple[str, str], _Mapping]:
    """By path and build id. pprof takes the first for the program, so libraries and the kernel come last."""
    mappings: dict[tuple[str, str], _Mapping] = {}
    for frame in sorted(frames, key=lambda frame: frame.file == KERNEL_FILE or ".so" in frame.file):
        if frame.file:
            mapping = mappings.setdefault((frame.file, frame.build_id), _Mapping(len(mappings) + 1))
            mapping.has_functions &= frame.has_symbol
            mapping.has_filenames &= bool(frame.source)
            mapping.has_line_numbers &= bool(frame.line)
    return mappings


def _places(locations: Numbering[Frame], strings: Numbering[str]) -> Iterator[bytes]:
    """A mapping for each file, a location for each frame, and a function for each name in each source file."""
    mappings, functions = _mappings(locations), Numbering[tuple[str, str]](first=1)
    for (path, build_id), mapping in mappings.items():
        span = number(2, mapping.id * _ROOM_PER_FILE), number(3, (mapping.id + 1) * _ROOM_PER_FILE)
        names = number(5, strings[path]), number(6, strings[build_id])
        known = number(7, mapping.has_functions), number(8, mapping.has_filenames), number(9, mapping.has_line_numbers)
        yield nested(_MAPPING, number(1, mapping.id), *span, *names, *known)
    for frame, location_id in locations.items():
        mapping_id = mappings[frame.file, frame.build_id].id if frame.file else 0
        address = mapping_id * _ROOM_PER_FILE + frame.offset if frame.offset else 0
        line = nested(4, number(1, functions[frame.name, frame.source]), number(2, frame.line))
        yield nested(_LOCATION, number(1, location_id), number(2, mapping_id), number(3, address), line)
    for (name, source), function_id in functions.items():
        yield nested(_FUNCTION, number(1, function_id), number(2, strings[name]), number(4, strings[source]))


def write(profile: Profile) -> Iterator[bytes]:
    """The fields of the message, which is still to be compressed."""
    strings, locations = Numbering[str](), Numbering[Frame](first=1)
    strings[""] = 0
    yield from _types(profile, strings)
    yield from _samples(profile, locations, strings)
    yield from _places(locations, strings)
    yield from (nested(_STRING, printable(each).encode(errors="replace")) for each in strings)
    yield number(_TIME, round(profile.start * 1e9))
    yield number(_DURATION, round((profile.end - profile.start) * 1e9))
