"""signal(): the name of a signal."""

from __future__ import annotations

import signal

from perfbpfd.decoders.base import Decoder
from perfbpfd.decoders.plain import Named

_TABLE = tuple((member.name, member.value) for member in signal.Signals if member.value < 32)

DECODERS = [Decoder("signal", Named(_TABLE), takes_any_number=True)]
