"""A profile as one page of HTML, with no outside assets. flame_graph.js draws it."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import itertools
import json
import operator
from array import array
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from perfbpfd.base.text import printable
from perfbpfd.outputs.export.call_tree import Detail, common_length
from perfbpfd.outputs.export.numbering import Numbering
from perfbpfd.outputs.export.profile import KERNEL_FILE, Frame, Profile, is_note

_ELEMENTS_AT_ONCE = 256
_name_of = operator.attrgetter("name")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { margin: 1rem } h1 { font-size: 1.2rem; margin: 0 }
header { display: flex; flex-wrap: wrap; gap: .3rem 1rem; align-items: baseline }
#detail { margin: .4rem 0; height: 1.5em; white-space: pre; overflow: hidden; text-overflow: ellipsis }
#graph { position: relative }
#graph div { position: absolute; height: 17px; overflow: hidden; white-space: pre; text-overflow: ellipsis;
  font: 12px/17px ui-monospace, monospace; text-indent: 3px; color: #111; cursor: pointer;
  background: hsl(var(--hue) var(--colour, 80%) 72%); box-shadow: inset -1px 0 Canvas }
#graph .label, #graph .note { --colour: 0% } #graph .note { font-style: italic }
#graph .above { opacity: .55 } #graph .match { background: #e879f9 } #graph div:hover { filter: brightness(1.1) }
"""


@functools.cache
def _script() -> str:
    return Path(__file__).with_suffix(".js").read_text()


def policy() -> str:
    """The Content-Security-Policy under which the page is served. No other script can run."""
    digest = base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()
    return f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"


def _names(frames: tuple[Frame, ...]) -> tuple[str, ...]:
    return tuple(map(_name_of, frames))


DETAIL = Detail(has_labels=True, has_lines=False, keys=_names)


def _kind(frame: Frame) -> str:
    return "kernel" if frame.file == KERNEL_FILE else "note" if is_note(frame) else "user"


def _boxes(profile: Profile, names: Numbering[tuple[str, str]]) -> Iterator[tuple[int, int, int]]:
    """Each box's parent, the number of its name and kind, and its weight. Labels lie above the roots."""
    parents, name_numbers, weights = array("i", [-1]), array("i", [names["all", "label"]]), [0]
    # The names of the last stack, and the boxes from the top one down to its leaf.
    last_names: tuple[str, ...] = ()
    path = [0]
    for (labels, held_frames), weight in profile.weighted():
        frames = held_frames[:]
        label_names = [f"{name}={value}" for name, value in zip(profile.labels, labels, strict=False)]
        stack_names = (*label_names, *_names(frames))
        shared = common_length(last_names, stack_names)
        del path[1 + shared :]
        for step in range(shared, len(stack_names)):
            kind = "label" if step < len(label_names) else _kind(frames[step - len(label_names)])
            parents.append(path[-1])
            name_numbers.append(names[stack_names[step], kind])
            path.append(len(weights))
            weights.append(0)
        weights[path[-1]] += weight
        last_names = stack_names
    for box in range(len(weights) - 1, 0, -1):
        weights[parents[box]] += weights[box]
    return zip(parents, name_numbers, weights, strict=True)


def _json(value: object) -> str:
    """Without a <, nothing in the data can end its element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _json_array(elements: Iterator[object]) -> Iterator[str]:
    yield "["
    separator = ""
    while some := list(itertools.islice(elements, _ELEMENTS_AT_ONCE)):
        yield separator + _json(some)[1:-1]
        separator = ","
    yield "]"


def _data(profile: Profile) -> Iterator[str]:
    """What the script draws, as the pieces of a JSON object."""
    names = Numbering[tuple[str, str]]()
    yield f'{{"unit":{_json(profile.unit)},"boxes":'
    yield from _json_array(_boxes(profile, names))
    yield ',"names":'
    yield from _json_array((printable(name), kind) for name, kind in names)
    yield "}"


def write(profile: Profile) -> Iterator[bytes]:
    """The page for a profile that has been trimmed with DETAIL."""
    title, end = html.escape(profile.probe), datetime.fromtimestamp(profile.end, timezone.utc)
    before_data = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<link rel="icon" href="data:,"><title>{title}: flame graph</title><style>{_STYLE}</style>',
        f"<header><h1>{title}</h1><span>{profile.end - profile.start:,.0f} s, until {end:%F %T} UTC</span>",
        '<input id="search" type="search" placeholder="Search" aria-label="Search">',
        '<button id="reset">Reset zoom</button><span id="matched" role="status"></span></header>',
        '<p id="detail"></p><div id="graph"></div><noscript>This page needs JavaScript.</noscript>',
        '<script id="data" type="application/json">',
    ]
    yield "\n".join(before_data).encode()
    yield from map(str.encode, _data(profile))
    yield f"</script><script>{_script()}</script>".encode()
