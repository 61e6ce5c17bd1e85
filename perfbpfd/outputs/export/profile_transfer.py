"""A trimmed profile on its way over the control socket: lines of JSON, in gzip, in base64."""

from __future__ import annotations

import base64
import gzip
import io
import json
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

from perfbpfd.outputs.export.numbering import Numbering
from perfbpfd.outputs.export.profile import Frame, Profile, Stack
from perfbpfd.outputs.export.profile_formats import Encoded


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def lines(profile: Profile) -> Iterator[bytes]:
    """The profile's other fields, and then each stack with those of its frames that no earlier one had."""
    yield _line({**vars(profile), "factor": str(profile.factor), "counted": None})
    numbers = Numbering[Frame]()
    for (labels, held_frames), weight in profile.counted.items():
        frames = held_frames[:]
        new_frames = [frame for frame in dict.fromkeys(frames) if frame not in numbers]
        yield _line([labels, new_frames, list(map(numbers.__getitem__, frames)), weight])


def dump(encoded: Encoded) -> str:
    """What `lines` has written, as text that can stand in an answer."""
    return base64.b64encode(encoded.gzipped).decode()


def load(dumped: str) -> Profile:
    """The trimmed profile that `dump` has encoded."""
    frames: list[Frame] = []
    counted: Counter[Stack] = Counter()
    with gzip.open(io.BytesIO(base64.b64decode(dumped))) as file:
        fields = json.loads(file.readline())
        for labels, new_frames, numbers, weight in map(json.loads, file):
            frames += (Frame(*each) for each in new_frames)
            counted[tuple(labels), tuple(map(frames.__getitem__, numbers))] += weight
    fields.update(factor=Fraction(fields["factor"]), labels=tuple(fields["labels"]), counted=counted)
    return Profile(**fields)
