"""A profile in pprof's format. The numbers of fields are those of its profile.proto."""

from __future__ import annotations

import gzip
from collections.abc import Callable, Iterator

from perfbpfd.base.text import printable
from perfbpfd.outputs.export.profile import KERNEL_FILE, Frame, Profile
from perfbpfd.outputs.export.protobuf import nested, number, numbers

_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = 1, 2, 3, 4, 5, 6
_TIME, _DURATION, _PERIOD_TYPE, _PERIOD = 9, 10, 11, 12
# No true address is given. Each file lies at a multiple of this.
_ROOM_PER_FILE = 1 << 36
_LARGEST_WEIGHT = (1 << 63) - 1


def _places(frames: dict[Frame, int], text: Callable[[str], int]) -> Iterator[bytes]:
    """A location and a function for each frame, and a mapping for each file. pprof takes the first for the program."""
    files: dict[tuple[str, str], int] = {}
    with_gaps = {(frame.file, frame.build_id) for frame in frames if not frame.has_symbol}
    for frame in sorted(frames, key=lambda frame: frame.file == KERNEL_FILE or ".so" in frame.file):
        own = frames[frame]
        mapping = files.setdefault((frame.file, frame.build_id), len(files) + 1) if frame.file else 0
        address = mapping * _ROOM_PER_FILE + frame.offset if frame.offset else 0
        yield nested(_LOCATION, number(1, own), number(2, mapping), number(3, address), nested(4, number(1, own)))
        yield nested(_FUNCTION, number(1, own), number(2, text(frame.name)))
    for (path, build_id), mapping in files.items():
        span = number(2, mapping * _ROOM_PER_FILE) + number(3, (mapping + 1) * _ROOM_PER_FILE)
        has_functions = number(7, (path, build_id) not in with_gaps)
        yield nested(
            _MAPPING, number(1, mapping), span, number(5, text(path)), number(6, text(build_id)), has_functions
        )


def pprof(profile: Profile) -> bytes:
    strings = {"": 0}
    frames: dict[Frame, int] = {}

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    value_type = number(1, text(profile.probe)) + number(2, text(profile.unit))
    parts = [nested(_SAMPLE_TYPE, value_type), nested(_PERIOD_TYPE, value_type), number(_PERIOD, 1)]
    for (labels, stack), weight in profile.weights().items():
        locations = [frames.setdefault(frame, len(frames) + 1) for frame in reversed(stack)]
        pairs = zip(profile.labels, labels, strict=False)
        tags = (nested(3, number(1, text(name)), number(2, text(value))) for name, value in pairs if value)
        parts.append(nested(_SAMPLE, numbers(1, locations), numbers(2, [min(weight, _LARGEST_WEIGHT)]), *tags))
    parts += _places(frames, text)
    parts += (nested(_STRING, printable(each).encode(errors="replace")) for each in strings)
    parts += number(_TIME, round(profile.start * 1e9)), number(_DURATION, round((profile.end - profile.start) * 1e9))
    return gzip.compress(b"".join(parts), compresslevel=1)
