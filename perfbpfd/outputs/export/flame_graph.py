"""A profile as one page of HTML, with no outside assets. flame_graph.js draws it."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import json
from datetime import datetime, timezone
from pathlib import Path

from perfbpfd.base.text import printable
from perfbpfd.outputs.export.profile import KERNEL_FILE, Profile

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


def _tree(profile: Profile) -> dict[str, object]:
    """The names with their kinds, and for each box its parent, its name and its weight. Labels lie above the roots."""
    names = {("all", "label"): 0}
    boxes, numbers = [[-1, 0, 0]], dict[tuple[int, int], int]()
    for (labels, frames), weight in profile.weights().items():
        path = [(f"{name}={value}", "label") for name, value in zip(profile.labels, labels, strict=False)]
        for frame in frames:
            is_note = not frame.file and frame.name.startswith("[")
            path.append((frame.name, "kernel" if frame.file == KERNEL_FILE else "note" if is_note else "user"))
        box = 0
        boxes[box][2] += weight
        for entry in path:
            key = box, names.setdefault(entry, len(names))
            box = numbers.setdefault(key, len(boxes))
            if box == len(boxes):
                boxes.append([*key, 0])
            boxes[box][2] += weight
    return {"unit": profile.unit, "names": [(printable(name), kind) for name, kind in names], "boxes": boxes}


def flame_graph(profile: Profile) -> bytes:
    # Without a <, nothing in the data can end its element.
    data = json.dumps(_tree(profile), separators=(",", ":")).replace("<", "\\u003c")
    title, end = html.escape(profile.probe), datetime.fromtimestamp(profile.end, timezone.utc)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<link rel="icon" href="data:,"><title>{title}: flame graph</title><style>{_STYLE}</style>',
        f"<header><h1>{title}</h1><span>{profile.end - profile.start:,.0f} s, until {end:%F %T} UTC</span>",
        '<input id="search" type="search" placeholder="Search" aria-label="Search">',
        '<button id="reset">Reset zoom</button><span id="matched" role="status"></span></header>',
        '<p id="detail"></p><div id="graph"></div><noscript>This page needs JavaScript.</noscript>',
        f'<script id="data" type="application/json">{data}</script><script>{_script()}</script>',
    ]
    return "\n".join(parts).encode()
