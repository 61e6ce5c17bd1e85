"""Which CPUs there are. The numbering may have holes."""

from __future__ import annotations

import functools
from pathlib import Path

_FOLDER = Path("/sys/devices/system/cpu")


def parse_list(text: str) -> list[int]:
    found: list[int] = []
    for part in text.strip().split(","):
        if part:
            low, _, high = part.partition("-")
            found.extend(range(int(low), int(high or low) + 1))
    return found


def online() -> list[int]:
    return parse_list((_FOLDER / "online").read_text())


@functools.cache
def possible() -> list[int]:
    return parse_list((_FOLDER / "possible").read_text())
