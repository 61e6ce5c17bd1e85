"""A probe's verdict: whether its numbers are complete and, if not, what they lack and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from perfbpfd.base.errors import Gap, ProbeState

if TYPE_CHECKING:
    from perfbpfd.outputs.export.snapshot import ProbeStatus

COMPLETE = "complete"
_GAPS = {
    Gap.RESTART: "at a restart",
    Gap.RELOAD: "at a reload",
    Gap.SUSPENDED: "while it was suspended by max_rate",
    Gap.WAITING: "while it waited for its module or binary",
    Gap.FAILED: "while it had failed",
    Gap.SKIPPED: "where sites were skipped",
    Gap.LATE: "before a new or changed file, a process, a CPU, a module or a waiting call was hooked",
    Gap.MOVED: "where a process had moved probed code out of its file",
    Gap.TLS: "on encrypted connections, which may hide requests (`tls: true` reads those of libssl)",
    Gap.HTTP2: "on connections of HTTP/2, whose requests are not read",
    Gap.UNPARSED: "on connections whose bytes could not be read or followed",
    Gap.UNTRACKED: "on connections for which there was no room",
}
# The books in which anything but 0 is something missing.
_SHORTFALLS = {
    "missed": "hits that the kernel skipped",
    "overflow": "hits without a series of their own, past max_series",
    "events_lost": "events lost",
    "events_unwritten": "events that are not in the log",
    "events_uncertain": "events that may or may not be in the log",
    "decoder_errors": "readings with a key that cannot be decoded",
}


def what_is_missing(probe: ProbeStatus) -> Iterator[str]:
    """A phrase for each thing that a probe's numbers lack, since they began from 0."""
    if probe.state is not ProbeState.ATTACHED:
        yield f"not counting: {probe.state} ({probe.reason})"
    for reason, count in probe.gaps.items():
        if count:
            yield f"{count:,} {'gap' if count == 1 else 'gaps'} {_GAPS[Gap(reason)]}"
    if probe.detached_seconds:
        yield f"{probe.detached_seconds:,.3f} s without hooks"
    yield from (f"hits lost to {reason}: {count:,}" for reason, count in probe.lost.items() if count)
    yield from (f"{words}: {probe.books[book]:,}" for book, words in _SHORTFALLS.items() if probe.books.get(book))
