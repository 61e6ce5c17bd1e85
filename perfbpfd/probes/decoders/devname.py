"""devname(): a block device, by the kernel's dev_t."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.language.values import Names, Printer, Shown, Topic

_MINOR_BITS = 20


@frozen
class Device(Printer):
    kind = "device"
    topic = Topic.DEVICES

    def show(self, raw: int, names: Names) -> Shown:
        major, minor = divmod(raw, 1 << _MINOR_BITS)
        return names.device(major, minor) or f"{major}:{minor}"


DECODERS = [Decoder("devname", Device())]
