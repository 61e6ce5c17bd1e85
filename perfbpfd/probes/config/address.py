"""The address on which the endpoint listens."""

from __future__ import annotations

import re

from perfbpfd.base.errors import Problem

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%\w+)?)\]|(?P<host>[A-Za-z0-9_.-]{0,253})):(?P<port>[0-9]{1,5})")
_HIGHEST_PORT = 65535


def parse_address(text: str) -> tuple[str, int]:
    """The host and the port of `HOST:PORT`, `[IPV6]:PORT` or `:PORT`."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match["port"]) > _HIGHEST_PORT:
        hint = "write HOST:PORT, as in 127.0.0.1:19435, [::1]:19435 or :19435"
        # A URL may carry user:password@ before its host.
        raise Problem("this is not an address" if "@" in text else f'"{text:.60}" is not an address', hint)
    return match["ipv6"] or match["host"], int(match["port"])
