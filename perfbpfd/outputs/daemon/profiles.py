"""The command `profile` of the control socket."""

from __future__ import annotations

import json
import socket
from typing import Any

from perfbpfd.base.errors import HostError
from perfbpfd.outputs.export import profile_transfer
from perfbpfd.outputs.export.profile_formats import FORMATS, Encoded
from perfbpfd.outputs.serve.profile_source import ProfileSource


def _wait_for_end_of_window(connection: socket.socket) -> None:
    """Tell the client that its window has begun, and wait until it shuts its side of the connection."""
    connection.sendall(b"{}\n")
    patience = connection.gettimeout()
    connection.settimeout(None)
    connection.recv(1)
    connection.settimeout(patience)


def _answer(encoded: Encoded) -> bytes:
    return json.dumps({"profile": profile_transfer.dump(encoded)}).encode() + b"\n"


def answer_profile(source: ProfileSource, asked: dict[str, Any], connection: socket.socket) -> None:
    """Send a probe's profile, trimmed for the format in which the client will write it."""
    format_ = FORMATS.get(str(asked.get("format")))
    if format_ is None:
        raise HostError("the daemon does not know this format; are they of the same version?")
    with source.request(str(asked.get("probe")), float(asked.get("older", 0))) as request:
        if asked.get("is_window"):
            source.begin_window(request)
            _wait_for_end_of_window(connection)
        # It is sent while it still counts as a request, since a slow client keeps it in memory.
        connection.sendall(_answer(source.encode(request, format_, profile_transfer.lines)))
