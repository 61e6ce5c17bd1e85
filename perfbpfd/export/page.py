"""The status page. It has no script and loads nothing."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator
from typing import Any

from perfbpfd import __version__
from perfbpfd.base.text import printable
from perfbpfd.export.snapshot import Snapshot
from perfbpfd.export.summary import amount, label_text, quantile, summarize

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SHOWN_SERIES = 10
_BOOKS = ("hits", "recorded", "filtered", "lost", "pending", "events_delivered", "events_lost")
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
    return html.escape(printable(str(value), keep="\n"))


def _row(*cells: object, tag: str = "td") -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _overview(probe: dict[str, Any]) -> str:
    books = {**probe["books"], **({"lost": sum(probe["lost"].values())} if probe["lost"] else {})}
    numbers = "".join(f"<td>{books[name]:,}</td>" if name in books else "<td></td>" for name in _BOOKS)
    name, state = _text(probe["name"]), probe["state"]
    return f'<tr><td><a href="#{name}">{name}</a></td><td class="text {state}">{state}</td>{numbers}</tr>'


def _histogram(metric: dict[str, Any]) -> Iterator[str]:
    counts = metric["buckets"]
    bounds = ["≤ " + amount(bound, metric["name"]) for bound in metric["bounds"]] + ["above"]
    used = [n for n, count in enumerate(counts) if count]
    yield '<table class="histogram">' + _row("bucket", "count", "", tag="th")
    for n in range(used[0], used[-1] + 1):
        bar = f'<td class="bar"><div style="width:{100 * counts[n] / max(counts):.1f}%"></div></td>'
        yield f"<tr><td>{bounds[n]}</td><td>{counts[n]:,}</td>{bar}</tr>"
    yield "</table>"


def _metric(metric: dict[str, Any]) -> Iterator[str]:
    shares = (0.5, 0.99) if metric["buckets"] else ()
    yield f'<h3>{_text(metric["name"])}</h3><div class="pair">'
    if metric["top"]:
        heading = (
            f"top {_SHOWN_SERIES} of {metric['series']:,} series" if metric["series"] > _SHOWN_SERIES else "series"
        )
        yield "<table>" + _row(heading, *(("count", "p50", "p99") if shares else ("value",)), tag="th")
        for series in metric["top"][:_SHOWN_SERIES]:
            quantiles = (quantile(share, metric, series["buckets"]) for share in shares)
            yield _row(label_text(series["labels"]) or "all", f"{series['value']:,}", *quantiles)
        yield "</table>"
    else:
        yield "<p>No series yet.</p>"
    if any(metric["buckets"]):
        yield from _histogram(metric)
    yield "</div>"


def _section(probe: dict[str, Any]) -> Iterator[str]:
    name, state = _text(probe["name"]), probe["state"]
    yield f'<section id="{name}"><h2>{name} <small class="{state}">{state}</small></h2>'
    yield f"<p>{_text(probe['help'])} <code>{_text(probe['hook'])}</code></p>"
    losses = [f"lost {count:,}: {reason}" for reason, count in probe["lost"].items() if count]
    for note in filter(None, (probe["cause"], *(f"warning: {text}" for text in probe["warnings"]), *losses)):
        yield f"<pre>{_text(note)}</pre>"
    for metric in probe["metrics"]:
        yield from _metric(metric)
    yield "</section>"


def status_page(snapshot: Snapshot) -> bytes:
    probes, host = summarize(snapshot)["probes"], _text(os.uname().nodename)
    headings = "".join(f"<th>{name.replace('_', ' ')}</th>" for name in _BOOKS)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<link rel="icon" href="data:,"><title>perfbpfd on {host}</title><style>{_STYLE}</style>',
        f"<h1>perfbpfd on {host}</h1><p>Version {__version__}, {'ready' if snapshot.ready else 'starting'}. ",
        '<a href="metrics">Metrics</a>. At rest, hits = recorded + filtered + lost + pending.</p>',
        f'<div class="scroll"><table><tr><th>probe</th><th class="text">state</th>{headings}</tr>',
        *map(_overview, probes),
        "</table></div>",
        *(part for probe in probes for part in _section(probe)),
    ]
    return "\n".join(parts).encode(errors="replace")
