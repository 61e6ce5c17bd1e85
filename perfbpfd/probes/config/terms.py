"""The terms that an expression may use, such as `pid` and `arg0`, gathered from the sources."""

from __future__ import annotations

import functools

from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import Source
from perfbpfd.probes.sources.terms import EVENT_TERMS, TERMS

POSITIONAL = tuple(f"arg{n}" for n in range(12))
# Every probe has these, whatever its source.
COMMON_TERMS = frozenset({*TERMS, "function", "latency"})

# In `Source.terms`, these two stand for all named arguments and for all positional ones.
_NAMED_ARGUMENTS = "args"
_POSITIONAL_ARGUMENTS = "argN"


@functools.cache
def own_terms(source: Source) -> frozenset[str]:
    """The terms that a source has beyond the common ones. `args` stands for any args.NAME."""
    if _POSITIONAL_ARGUMENTS in source.terms:
        return (source.terms - {_POSITIONAL_ARGUMENTS}).union(POSITIONAL[: source.most_arguments])
    return source.terms


def describe_own_terms(source: Source) -> str:
    """The same terms in words, for a hint."""
    words = {_NAMED_ARGUMENTS: "args.NAME", _POSITIONAL_ARGUMENTS: f"arg0 to arg{source.most_arguments - 1}"}
    return ", ".join(words.get(term, term) for term in sorted(source.terms))


def _known_terms() -> tuple[str, ...]:
    of_sources = {term for source in sources().values() for term in own_terms(source)}
    return tuple(sorted({*COMMON_TERMS, *EVENT_TERMS, *of_sources} - {_NAMED_ARGUMENTS}))


KNOWN_TERMS = _known_terms()
