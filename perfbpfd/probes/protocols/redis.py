"""Redis, in versions 2 and 3 of its protocol."""

from perfbpfd.probes.protocols.base import Field, Protocol

_FIELDS = (
    # What the server does not know as a command may be anything, even a password.
    Field("command", words=3, unless=("is_unknown", "UNKNOWN")),
    Field("result", is_late=True, names=(("ok", 0), ("error", 1))),
    Field("is_unknown", is_late=True),
)
PROTOCOLS = [Protocol("redis", _FIELDS)]
