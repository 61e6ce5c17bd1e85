"""The status page that the endpoint serves at /. It is plain HTML, with no script and no outside assets."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator

from perfbpfd import __version__
from perfbpfd.base.errors import ProbeState
from perfbpfd.base.text import printable
from perfbpfd.outputs.export.human_text import amount, label_text, quantile
from perfbpfd.outputs.export.snapshot import Snapshot
from perfbpfd.outputs.export.summary import Summary, books_with_lost, summarize
from perfbpfd.outputs.export.verdict import COMPLETE

# The Content-Security-Policy under which the page is served.
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SHOWN_SERIES = 10
_QUANTILES = {"p50": 0.5, "p99": 0.99}
_OVERVIEW_BOOKS = ("hits", "recorded", "filtered", "lost", "pending", "missed", "events_delivered", "events_lost")
_PROFILE_LINKS = {
    "flame graph": "format=html",
    "of the next 10 s": "format=html&amp;seconds=10",
    "folded": "format=folded",
    "pprof": "format=pprof",
}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 68rem; margin: 1.5rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: .5rem 0 }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #8884; font-variant-numeric: tabular-nums }
th:first-child, td:first-child, .text { text-align: left; overflow-wrap: anywhere }
.scroll { overflow-x: auto } section { border-top: 1px solid #8886; margin-top: 1.5rem }
h2 { font-size: 1.15rem } h3, code, pre { font: .9rem ui-monospace, monospace } pre { white-space: pre-wrap }
.attached { color: #1a8f3c } .waiting, .suspended { color: #b07500 } .failed { color: #d33 }
.bar { width: 18rem } .bar div { height: .8rem; background: #4a86cf }
.pair { display: flex; flex-wrap: wrap; gap: 0 2.5rem; align-items: start }
"""


def _text(value: object) -> str:
    """Any value as HTML text. Labels come from the probed processes, so nothing may pass for markup."""
    return html.escape(printable(str(value), keep="\n"))


def _row(*cells: object, tag: str = "td") -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _overview_row(probe: Summary) -> str:
    """A probe's row in the table at the top. The state doubles as the CSS class that colours it."""
    books = books_with_lost(probe)
    numbers = "".join(f"<td>{books[name]:,}</td>" if name in books else "<td></td>" for name in _OVERVIEW_BOOKS)
    name, state = _text(probe["name"]), ProbeState(probe["state"])
    is_complete = probe["verdict"] == COMPLETE
    verdict = f'<td class="text">{COMPLETE}</td>' if is_complete else '<td class="text failed">incomplete</td>'
    return f'<tr><td><a href="#{name}">{name}</a></td><td class="text {state}">{state}</td>{numbers}{verdict}</tr>'


def _bucket_table(metric: Summary) -> Iterator[str]:
    """A bar for each bucket, from the first that has hits to the last."""
    counts = metric["buckets"]
    bounds = ["≤ " + amount(bound, metric["name"]) for bound in metric["bounds"]] + ["above"]
    with_hits = [bucket for bucket, count in enumerate(counts) if count]
    yield '<table class="histogram">' + _row("bucket", "count", "", tag="th")
    for bucket in range(with_hits[0], with_hits[-1] + 1):
        percent = 100 * counts[bucket] / max(counts)
        bar = f'<td class="bar"><div style="width:{percent:.1f}%"></div></td>'
        yield f"<tr><td>{bounds[bucket]}</td><td>{counts[bucket]:,}</td>{bar}</tr>"
    yield "</table>"


def _series_table(metric: Summary) -> Iterator[str]:
    """The metric's largest series."""
    is_cut_short = metric["series"] > _SHOWN_SERIES
    heading = f"top {_SHOWN_SERIES} of {metric['series']:,} series" if is_cut_short else "series"
    quantiles = _QUANTILES if metric["buckets"] else {}
    yield "<table>" + _row(heading, "count" if metric["buckets"] else "value", *quantiles, tag="th")
    for series in metric["top"][:_SHOWN_SERIES]:
        cells = (quantile(share, metric, series["buckets"]) for share in quantiles.values())
        yield _row(label_text(series["labels"]) or "all", f"{series['value']:,}", *cells)
    yield "</table>"


def _metric(metric: Summary) -> Iterator[str]:
    yield f'<h3>{_text(metric["name"])}</h3><div class="pair">'
    if metric["top"]:
        yield from _series_table(metric)
    else:
        yield "<p>No series yet.</p>"
    if any(metric["buckets"]):
        yield from _bucket_table(metric)
    yield "</div>"


def _notes(probe: Summary) -> Iterator[str]:
    """A probe's verdict, and whatever else is amiss with it."""
    yield probe["verdict"]
    if probe["cause"]:
        yield probe["cause"]
    yield from (f"warning: {warning}" for warning in probe["warnings"])
    yield from (f"in the profile: {note}" for note in probe["profile_notes"])


def _section(probe: Summary) -> Iterator[str]:
    """Everything about one probe."""
    name, state = _text(probe["name"]), ProbeState(probe["state"])
    yield f'<section id="{name}"><h2>{name} <small class="{state}">{state}</small></h2>'
    yield f"<p>{_text(probe['help'])} <code>{_text(probe['hook'])}</code></p>"
    if probe["has_profile"]:
        links = (f'<a href="profile/{name}?{query}">{text}</a>' for text, query in _PROFILE_LINKS.items())
        yield f"<p>Profile: {', '.join(links)}.</p>"
    for note in _notes(probe):
        yield f"<pre>{_text(note)}</pre>"
    for metric in probe["metrics"]:
        yield from _metric(metric)
    yield "</section>"


def status_page(snapshot: Snapshot) -> bytes:
    """The whole page: a table of all probes, and then a section for each."""
    probes = summarize(snapshot)["probes"]
    host = _text(os.uname().nodename)
    headings = "".join(f"<th>{name.replace('_', ' ')}</th>" for name in _OVERVIEW_BOOKS)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<link rel="icon" href="data:,"><title>perfbpfd on {host}</title><style>{_STYLE}</style>',
        f"<h1>perfbpfd on {host}</h1><p>Version {__version__}, {'ready' if snapshot.ready else 'starting'}. ",
        '<a href="metrics">Metrics</a>. At rest, hits = recorded + filtered + lost + pending.</p>',
        f'<div class="scroll"><table><tr><th>probe</th><th class="text">state</th>{headings}',
        '<th class="text">verdict</th></tr>',
        *map(_overview_row, probes),
        "</table></div>",
        *(part for probe in probes for part in _section(probe)),
    ]
    return "\n".join(parts).encode(errors="replace")
