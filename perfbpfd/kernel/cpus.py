"""The numbers of this machine's CPUs. The numbering may have holes."""

from __future__ import annotations

import functools
from pathlib import Path

_FOLDER = Path("/sys/devices/system/cpu")


def parse_list(text: str) -> list[int]:
    """The numbers in a list such as `0,2-5`."""
    numbers: list[int] = []
    for part in text.strip().split(","):
        if part:
            low, _, high = part.partition("-")
            numbers.extend(range(int(low), int(high or low) + 1))
    return numbers


def online() -> list[int]:
    """The CPUs that are running now."""
    return parse_list((_FOLDER / "online").read_text())


@functools.cache
def possible() -> list[int]:
    """The CPUs that could ever come online. This is fixed at boot."""
    return parse_list((_FOLDER / "possible").read_text())
