"""The forms in which a profile leaves the daemon."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from perfbpfd.base.text import printable
from perfbpfd.outputs.export.flame_graph import flame_graph
from perfbpfd.outputs.export.pprof import pprof
from perfbpfd.outputs.export.profile import Profile


def folded(profile: Profile) -> bytes:
    """A line for each stack, as `root;...;leaf WEIGHT`, whatever its labels."""
    one_word = functools.cache(lambda name: printable(name).replace(";", ":"))
    lines: Counter[str] = Counter()
    for (_, frames), weight in profile.weights().items():
        lines[";".join(one_word(frame.name) for frame in frames)] += weight
    return "".join(f"{line} {weight}\n" for line, weight in sorted(lines.items())).encode(errors="replace")


class Format(NamedTuple):
    render: Callable[[Profile], bytes]
    content_type: str
    # Of the names of files in this format.
    endings: tuple[str, ...]


FORMATS = {
    "pprof": Format(pprof, "application/octet-stream", (".pprof", ".pb.gz", ".prof", ".pb")),
    "folded": Format(folded, "text/plain; charset=utf-8", (".folded", ".txt")),
    "html": Format(flame_graph, "text/html; charset=utf-8", (".html", ".htm")),
}
