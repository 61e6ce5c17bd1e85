"""ifname(): a network interface of the daemon's namespace, by its index."""

from __future__ import annotations

from dataclasses import dataclass

from perfbpfd.decoders.base import Decoder
from perfbpfd.model.quantities import signed
from perfbpfd.model.values import Names, Printer, Shown


@dataclass(frozen=True)
class Interface(Printer):
    topic = "interfaces"

    def show(self, raw: int, names: Names) -> Shown:
        return names.interface(raw) or str(signed(raw))


DECODERS = [Decoder("ifname", Interface())]
