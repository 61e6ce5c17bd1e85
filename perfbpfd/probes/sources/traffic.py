"""`xdp`, `tc` and `lsm`: hooks at which a program decides what happens. Only compiled objects have them."""

from __future__ import annotations

import errno
import socket
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.host.btf import FUNC
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.probes.sources.base import AttachPoint, Matches, Occupied, Site, Source, Wanted

_INTERFACE = r"[^\s/:\x00]{1,15}"
# The results that leave a packet to whatever comes next.
_XDP_PASS, _TCX_NEXT = 2, -1


def _on_interface(interface: str, target: str, program_type: int, attach_type: int, idle_verdict: int) -> Matches:
    indexes = {name: index for index, name in socket.if_nameindex()}
    if interface not in indexes:
        raise ProbeError(Reason.ABSENT, f"there is no interface {interface}", suggest(interface, indexes))
    point = AttachPoint(
        f"interface:{indexes[interface]}:{attach_type}",
        program_type,
        open_link=partial(bpf.link_to_interface, indexes[interface], attach_type),
        attach_type=attach_type,
        idle_verdict=idle_verdict,
    )
    return Matches([Site(target, point)])


class Xdp(Source):
    name = "xdp"
    help = "Each packet that an interface receives"
    form = "an interface"
    pattern = _INTERFACE
    changes_traffic = follows_interfaces = True

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        return _on_interface(target, target, bpf.PROG_XDP, bpf.XDP, _XDP_PASS)

    def explain(self, function: str, error: OSError) -> ProbeError:
        if error.errno in (errno.EBUSY, errno.EEXIST):
            message = f"{function} has an XDP program already, and takes only one"
            return Occupied(Reason.ATTACH, message, f"`ip link show {function}` tells which")
        return super().explain(function, error)


class Tc(Source):
    name = "tc"
    help = "Each packet that an interface receives, or each that it sends"
    form = "INTERFACE:ingress or INTERFACE:egress"
    pattern = f"{_INTERFACE}:(ingress|egress)"
    changes_traffic = follows_interfaces = True

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        btf = facts.btf()
        if not (btf and btf.named("struct tcx_link")):
            # A classifier that is added through netlink would stay after a crash, and go on deciding.
            raise ProbeError(Reason.UNSUPPORTED, "this kernel has no links for tc programs", "use Linux 6.6 or later")
        interface, _, direction = target.partition(":")
        attach_type = bpf.TCX_INGRESS if direction == "ingress" else bpf.TCX_EGRESS
        return _on_interface(interface, target, bpf.PROG_SCHED_CLS, attach_type, _TCX_NEXT)


class Lsm(Source):
    name = "lsm"
    help = "A security hook of the kernel"
    form = "a hook such as file_open"
    pattern = r"\w{1,100}"
    changes_traffic = True

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        modules = facts.read("sys/kernel/security/lsm")
        if modules is None or "bpf" not in modules.split(","):
            message = "/sys/kernel/security/lsm does not list bpf, so the program would never run"
            raise ProbeError(Reason.UNSUPPORTED, message, "mount securityfs, and boot with bpf among lsm=")
        btf = facts.btf()
        if not (btf and (btf_id := btf.find(f"bpf_lsm_{target}", FUNC))):
            hooks = (symbol.name.removeprefix("bpf_lsm_") for symbol in facts.symbols.functions("bpf_lsm_*"))
            raise ProbeError(Reason.ABSENT, f"no security hook {target} in this kernel", suggest(target, hooks))
        point = AttachPoint(f"lsm:{target}", bpf.PROG_LSM, attach_type=bpf.LSM_MAC, btf_id=btf_id, counts_misses=True)
        return Matches([Site(target, point)])


SOURCES = [Xdp(), Tc(), Lsm()]
