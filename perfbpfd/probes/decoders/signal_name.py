"""signal(): the name of a signal."""

from __future__ import annotations

import signal

from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.plain import Named

_TABLE = tuple((member.name, member.value) for member in signal.Signals if member.value < 32)

DECODERS = [Decoder("signal", Named(_TABLE), takes_any_number=True)]
