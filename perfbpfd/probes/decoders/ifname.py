"""ifname(): a network interface of the daemon's namespace, by its index."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import signed
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.language.values import Names, Printer, Shown, Topic


@frozen
class Interface(Printer):
    kind = "interface"
    topic = Topic.INTERFACES

    def show(self, raw: int, names: Names) -> Shown:
        return names.interface(raw) or str(signed(raw))


DECODERS = [Decoder("ifname", Interface())]
