"""Turning targets on the command line, such as `kprobe:tcp_*`, into a configuration."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from perfbpfd import catalog
from perfbpfd.base.errors import ConfigError, Problem
from perfbpfd.config.load import load, load_text
from perfbpfd.config.names import name_problem
from perfbpfd.config.spec import Config
from perfbpfd.host.kallsyms import is_glob
from perfbpfd.sources import sources

_LONGEST_NAME = 48
# A word that is neither part of a longer one nor a decoder's name, without leading underscores.
_FIELD_OR_TERM = re.compile(r"(?<!\w)_*([A-Za-z]\w*)(?![\w(])")
_CAST = re.compile(r"\.as\(.*?\)")


def _labels(expressions: Sequence[str]) -> dict[str, str]:
    """Name each expression after the last field or term that it mentions, or else by its position."""
    labels: dict[str, str] = {}
    for expression in expressions:
        words = _FIELD_OR_TERM.findall(_CAST.sub("", expression))
        labels[words[-1] if words and words[-1] not in labels else f"by{len(labels) + 1}"] = expression
    return labels


def _split(target: str) -> tuple[str, str]:
    """The source and its target. A bare name is a kernel function."""
    source, _, rest = target.partition(":")
    return (source, rest) if source in sources() else ("kprobe", target)


def _probe_name(source: str, target: str, taken: Collection[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", target.rpartition(":")[2]).strip("_")[-_LONGEST_NAME:] or source
    return f"{source}_{name}" if name_problem(name, None) or name in taken else name


def config_of(arguments: argparse.Namespace) -> Config:
    """The configuration that `--config` names, or that the targets make with `--by`, `--filter` and `--latency`."""
    if arguments.config and arguments.targets:
        raise ConfigError([Problem("give targets or --config, not both")])
    if arguments.config:
        return load(arguments.config)
    bundled = [target for target in arguments.targets if target in catalog.bundled()]
    probes: dict[str, Any] = {}
    for target in arguments.targets:
        source, rest = _split(target)
        probe: dict[str, Any] = {}
        if labels := ({"function": "function"} if is_glob(rest) else {}) | _labels(arguments.by):
            probe["labels"] = labels
        if arguments.filter:
            probe["filter"] = arguments.filter
        if target in bundled:
            probes[target] = probe
            continue
        probe[source] = rest
        if arguments.latency:
            probe["latency"] = {}
        probes[_probe_name(source, rest, [*probes, *bundled])] = probe
    try:
        return load_text(json.dumps({"include": bundled, "probes": probes}, ensure_ascii=False))
    except ConfigError as error:
        # Their places would be lines of a text that the user never saw.
        raise ConfigError(Problem(problem.message, *problem.hints) for problem in error.problems) from None
