"""The option `outermost`, which records only the outermost of nested calls."""

from __future__ import annotations

from perfbpfd.base import shapes
from perfbpfd.base.shapes import Option
from perfbpfd.probes.config.columns import EXPRESSION
from perfbpfd.probes.config.spec import Outermost

_PER = Option(EXPRESSION, "A call is inside another only if this number is the same at both entries", required=True)
OUTERMOST = Option(
    shapes.either(
        shapes.then(shapes.BOOLEAN, lambda is_on, place: Outermost(place=place) if is_on else None),
        shapes.then(shapes.record({"per": _PER}), lambda settings, place: Outermost(settings.values["per"], place)),
    ),
    "Of a thread's nested calls of the probe's functions, record only the outermost",
)
