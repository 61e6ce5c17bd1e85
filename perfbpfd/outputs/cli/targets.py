"""Turning targets on the command line, such as `kprobe:tcp_*`, into a configuration."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from perfbpfd.base.errors import ConfigError, Problem
from perfbpfd.base.text import is_glob
from perfbpfd.probes import catalog
from perfbpfd.probes.config.hooks import SOURCE_OPTIONS
from perfbpfd.probes.config.include import bundled_nodes
from perfbpfd.probes.config.load import load, load_text
from perfbpfd.probes.config.names import name_problem
from perfbpfd.probes.config.spec import Config
from perfbpfd.probes.decoders import decoders

_LONGEST_NAME = 48
_METRIC_NAMES = {"latency": "time", "sum": "summed", "histogram": "values"}
# A word that is neither part of a longer one nor a decoder's name, without leading underscores.
_FIELD_OR_TERM = re.compile(r"(?<!\w)_*([A-Za-z]\w*)(?![\w(])")
_QUOTED = r""""[^"]*"|'[^']*'"""
_NO_NAMES = re.compile(rf"\.as\(.*?\)|{_QUOTED}|\b(if|else)\b")


def _named(expressions: Sequence[str], stem: str) -> dict[str, str]:
    """Name each expression after the last field or term that it mentions, or else by a stem and its position."""
    labels: dict[str, str] = {}
    for expression in expressions:
        words = _FIELD_OR_TERM.findall(_NO_NAMES.sub("", expression))
        # What such a decoder gives is something other than its argument, as a socket's peer is.
        # Any decoder's name will do if the argument's is taken.
        outermost = expression.strip().partition("(")[0]
        if outermost in decoders() and (decoders()[outermost].reads_memory or not set(words[-1:]) - set(labels)):
            words.append(outermost)
        labels[words[-1] if words and words[-1] not in labels else f"{stem}{len(labels) + 1}"] = expression
    return labels


def split_target(target: str) -> tuple[str, str]:
    """The source and its target. A bare name is a kernel function."""
    source, _, rest = target.partition(":")
    return (source, rest) if source in SOURCE_OPTIONS else ("kprobe", target)


def _probe_name(source: str, target: str, taken: Collection[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", target.rpartition(":")[2]).strip("_")[-_LONGEST_NAME:] or source
    if not name_problem(name, None) and name not in taken:
        return name
    candidate, number = f"{source}_{name}", 1
    while candidate in taken:
        number += 1
        candidate = f"{source}_{name}_{number}"
    return candidate


def measure_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """A probe's options for `--latency`, `--sum` and `--histogram`. Several become `metrics`."""
    given = {"latency": {} if arguments.latency else None, "sum": arguments.sum, "histogram": arguments.histogram}
    measures = {name: value for name, value in given.items() if value is not None}
    if len(measures) > 1:
        return {"metrics": {_METRIC_NAMES[name]: {name: value} for name, value in measures.items()}}
    return measures


def _split_at_commas(texts: Sequence[str]) -> list[str]:
    """No expression has a comma, except in quotes and in str()."""
    parts: list[str] = []
    for piece in (piece for text in texts for piece in re.findall(rf"(?:{_QUOTED}|[^,])+", text)):
        unquoted = re.sub(_QUOTED, "", parts[-1]) if parts else ""
        if unquoted.count("(") > unquoted.count(")"):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece.strip())
    return parts


def event_options(shown: Sequence[str]) -> dict[str, Any]:
    """A probe's options for `--show`."""
    return {"events": _named(_split_at_commas(shown), "field")}


def _narrowed(bundled_probe: str, filter_: str) -> str:
    """A bundled probe's own filter, followed by the user's. The user's alone would replace it."""
    own = bundled_nodes(bundled_probe, [])[bundled_probe].value
    return f"{own['filter'].value}, {filter_}" if isinstance(own, dict) and "filter" in own else filter_


def config_of(
    targets: Sequence[str], path: str | None, by: Sequence[str], filter_: str | None, options: dict[str, Any]
) -> Config:
    """The configuration at a path, or else that of the targets with these labels, this filter and further options."""
    if path and targets:
        raise ConfigError([Problem("give targets or --config, not both")])
    if path:
        return load(path)
    bundled = [target for target in targets if target in catalog.bundled()]
    probes: dict[str, Any] = {}
    for target in targets:
        source, rest = split_target(target)
        probe = dict(options)
        function = {"function": "function"} if is_glob(rest) else {}
        if "events" in options:
            probe["events"] = function | options["events"]
        elif labels := function | _named(by, "by"):
            probe["labels"] = labels
        if filter_:
            probe["filter"] = _narrowed(target, filter_) if target in bundled else filter_
        if target in bundled:
            # A bundled probe that is timed has its own end.
            probe.pop("latency", None)
            probes[target] = probe
        else:
            probes[_probe_name(source, rest, [*probes, *bundled])] = probe | {source: rest}
    try:
        return load_text(json.dumps({"include": bundled, "probes": probes}, ensure_ascii=False))
    except ConfigError as error:
        # Their places would be lines of a text that the user never saw.
        raise ConfigError(Problem(problem.message, *problem.hints) for problem in error.problems) from None
