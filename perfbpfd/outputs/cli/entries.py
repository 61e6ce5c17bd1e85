"""What `perfbpfd list` finds."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen

BUNDLED = "bundled"


@frozen
class Entry:
    """One thing that was found. `kind` is a source's name, or BUNDLED."""

    kind: str
    name: str
    description: str
