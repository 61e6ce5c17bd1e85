"""Loads of TCP and UDP. Each has a network namespace to itself, with only loopback."""

import json
import re
import time

from tests.matrix.load import programs
from tests.matrix.load.registry import load
from tests.matrix.load.rows import seconds
from tests.matrix.load.tools import own_calls, own_sockets, stress_ng
from tests.matrix.load.units import FIRST_CPU
from tests.support.daemon import wait_for

HOSTS = {"IPv4": "127.0.0.1", "IPv6": "::1", "MPTCP": "127.0.0.1"}
IPERF_PORT = 5201
# What each client of slow_talks sends.
MESSAGE_BYTES = 5000
OWN = "the program"


def _units_by_protocol(rig, protocols=HOSTS, **options):
    """For each protocol, a network and a unit in it."""
    networks = {protocol: rig.network() for protocol in protocols}
    return networks, {
        protocol: rig.unit(protocol, network=network, **options) for protocol, network in networks.items()
    }


def _iperf(protocol):
    return [*(programs.as_mptcp() if protocol == "MPTCP" else ()), "iperf3", "--interval", 0]


def _start_iperf_server(network, unit, protocol):
    """It ends after one test. Returns its process, and the start of a client's command line."""
    server = unit.start(*_iperf(protocol), "--server", "--one-off", "--bind", HOSTS[protocol])
    network.wait_for_listener()
    return server, [*_iperf(protocol), "--client", HOSTS[protocol]]


def _final_counters(networks):
    """Each network's counters, once its connections have closed."""
    for network in networks.values():
        network.wait_until_closed()
    counted = {protocol: network.counters() for protocol, network in networks.items()}
    assert "MPTCP" not in counted or counted["MPTCP"]["MPTcpExtMPCapableSYNRX"], "the load fell back to plain TCP"
    return counted


@load("tcp_retransmits", "packet_drops", "softirq_duration")
def lossy_link(rig):
    """iperf3 over a link that loses packets, with buffers of many segments. Then SYN-ACKs are sent again."""
    networks, units = _units_by_protocol(rig)
    dropped = 0
    rig.growth()
    for protocol, network in networks.items():
        server, client = _start_iperf_server(network, units[protocol], protocol)
        network.run("sh", "-c", "ip link set lo mtu 1500 gso_max_size 8000 && tc qdisc add dev lo root netem loss 3%")
        units[protocol].run(*client, "--bytes", "4M", "--parallel", 2)
        server.wait()
        network.wait_until_closed()
        dropped += int(re.search(r"dropped (\d+)", network.run("tc", "-s", "qdisc", "show", "dev", "lo"))[1])
        network.run("tc", "qdisc", "del", "dev", "lo", "root")
    silent = rig.network()
    units["SYN-ACKs"] = rig.unit("silent", network=silent)
    own_sockets(units["SYN-ACKs"], "silent_clients")
    counted, ours = _final_counters(networks | {"SYN-ACKs": silent}), rig.growth()
    for name, unit in units.items():
        again = ours.value("tcp_retransmits_total", unit=unit.name)
        yield ours.row("tcp_retransmits", f"segments, {name}", again, counted[name]["TcpRetransSegs"], "RetransSegs")
    drops = sum(count for reason, count in ours.by("packet_drops_total", "reason").items() if "QDISC" in reason)
    yield ours.row("packet_drops", "packets that netem dropped", drops, dropped, "tc -s qdisc")


@load("tcp_connections", "tcp_traffic")
def open_connections(rig):
    """iperf3's client is frozen in the middle of its test, and its server reads what is left."""
    networks, servers = _units_by_protocol(rig)
    clients = {protocol: rig.unit(f"{protocol}-client", network=network) for protocol, network in networks.items()}
    for protocol, network in networks.items():
        _, client = _start_iperf_server(network, servers[protocol], protocol)
        clients[protocol].start(*client, "--time", 300, "--parallel", 2, "--bitrate", "20M")
        wait_for(lambda network=network: network.counters()["TcpOutSegs"] > 200, "iperf3 to send")
        clients[protocol].freeze()
    time.sleep(1)
    ours = rig.growth()
    for protocol, network in networks.items():
        client = network.bytes_of_open_connections(IPERF_PORT)
        true = {("client", way): count for way, count in client.items()}
        true |= {("server", "sent"): client["received"], ("server", "received"): client["sent"]}
        unit_of = {"client": clients[protocol].name, "server": servers[protocol].name}
        shown = {
            (side, way): ours.value(f"tcp_connections_{way}_bytes_total", side=side, unit=unit_of[side])
            for side, way in true
        }
        yield ours.row(
            "tcp_connections", f"bytes by side while open, {protocol}", shown, true, "ss", most_per_hit=1 << 17
        )
        shown = {
            (side, way): ours.value(f"tcp_traffic_{way}_bytes_total", side=side, unit=unit_of[side])
            for side, way in true
        }
        yield ours.row("tcp_traffic", f"bytes by side while open, {protocol}", shown, true, "ss", most_per_hit=1 << 17)


@load("tcp_connect_duration", "tcp_connections")
def many_connections(rig):
    networks, units = _units_by_protocol(rig)
    options = {"IPv4": "--sock-domain ipv4", "IPv6": "--sock-domain ipv6", "MPTCP": "--sock-protocol mptcp"}
    for protocol, unit in units.items():
        unit.run(*stress_ng(f"--sock 1 --sock-if lo {options[protocol]} --timeout 2"))
    counted, ours = _final_counters(networks), rig.growth()
    for protocol, unit in units.items():
        kernels = counted[protocol]
        attempts = ours.value("tcp_connect_duration_seconds_count", unit=unit.name)
        yield ours.row(
            "tcp_connect_duration", f"attempts, {protocol}", attempts, kernels["TcpActiveOpens"], "ActiveOpens"
        )
        lives = ours.by("tcp_connections_life_seconds_count", "side", unit=unit.name)
        connected, source = kernels["TcpActiveOpens"] - kernels["TcpAttemptFails"], "ActiveOpens - AttemptFails"
        if protocol == "MPTCP":
            # AttemptFails lacks an attempt that its program gives up. Only MPTCP counts the handshakes that end well.
            connected, source = kernels["MPTcpExtMPCapableSYNACKRX"], "MPCapableSYNACKRX"
        true = {"client": connected, "server": kernels["TcpPassiveOpens"]}
        yield ours.row("tcp_connections", f"lives by side, {protocol}", lives, true, f"{source}, PassiveOpens")


@load("tcp_resets_received", "tcp_connect_duration", "tcp_accept_wait")
def resets(rig):
    networks, units = _units_by_protocol(rig)
    seen = {protocol: own_sockets(unit, "troubles", protocol) for protocol, unit in units.items()}
    counted, ours = _final_counters(networks), rig.growth()
    for protocol, unit in units.items():
        kernels = counted[protocol]
        # EstabResets also counts the side that sends the reset, so the program tells how many it received.
        true = {"connecting": kernels["TcpAttemptFails"], "established": seen[protocol]["reset"]}
        shown = ours.by("tcp_resets_received_total", "state", unit=unit.name)
        yield ours.row(
            "tcp_resets_received", f"resets by state, {protocol}", shown, true, "AttemptFails, and the program"
        )
        true = {
            "refused": kernels["TcpAttemptFails"],
            "connected": kernels["TcpActiveOpens"] - kernels["TcpAttemptFails"],
        }
        shown = ours.by("tcp_connect_duration_seconds_count", "result", unit=unit.name)
        yield ours.row(
            "tcp_connect_duration", f"attempts by result, {protocol}", shown, true, "ActiveOpens, AttemptFails"
        )
        accepted = ours.value("tcp_accept_wait_seconds_count", unit=unit.name)
        yield ours.row(
            "tcp_accept_wait", f"connections, {protocol}", accepted, kernels["TcpPassiveOpens"], "PassiveOpens"
        )


@load("tcp_listen_overflows")
def full_queues(rig):
    networks, units = _units_by_protocol(rig)
    for protocol, unit in units.items():
        own_sockets(unit, "overflows", protocol)
    counted, ours = _final_counters(networks), rig.growth()
    for protocol, unit in units.items():
        overflows, true = (
            ours.value("tcp_listen_overflows_total", unit=unit.name),
            counted[protocol]["TcpExtListenOverflows"],
        )
        yield ours.row("tcp_listen_overflows", f"packets, {protocol}", overflows, true, "ListenOverflows")


@load("tcp_connect_duration", "tcp_accept_wait", "tcp_connections")
def slow_link(rig):
    """Each packet takes 100 ms, so that the program's own clock is a fair reference."""
    networks, units = _units_by_protocol(rig, ("IPv6", "MPTCP"), cpus=FIRST_CPU)
    for network in networks.values():
        network.run("tc", "qdisc", "add", "dev", "lo", "root", "netem", "delay", "100ms")
    seen = {protocol: own_sockets(unit, "slow_talks", protocol) for protocol, unit in units.items()}
    counted, ours = _final_counters(networks), rig.growth()

    def time_row(probe, figure, metric, protocol, source=OWN, **labels):
        total, true = ours.value(f"{metric}_seconds_sum", unit=units[protocol].name, **labels), seen[protocol][figure]
        return ours.row(probe, f"{figure} time, {protocol}", total, seconds(true), source, most_per_hit=true / 2)

    for protocol, unit in units.items():
        yield time_row("tcp_connect_duration", "connect", "tcp_connect_duration", protocol)
        yield time_row("tcp_accept_wait", "accept", "tcp_accept_wait", protocol)
        shown = {way: ours.value(f"tcp_connections_{way}_bytes_total", unit=unit.name) for way in ("sent", "received")}
        # Multipath TCP may send a message again by itself, and to its subflow that is new data.
        again = counted[protocol]["MPTcpExtMPTCPRetrans"]
        true = dict.fromkeys(shown, seen[protocol]["bytes"] + again * MESSAGE_BYTES)
        yield ours.row(
            "tcp_connections",
            f"bytes when closed, {protocol}",
            shown,
            true,
            f"{OWN}, and {again} MPTCPRetrans",
            most_per_hit=MESSAGE_BYTES,
        )
    # Multipath TCP closes its subflows some time after the program has seen the end.
    yield time_row("tcp_connections", "life", "tcp_connections_life", "IPv6", side="client")
    yield time_row("tcp_connections", "round trip", "tcp_connections_round_trip", "IPv6", "TCP_INFO", side="client")


@load("udp_receive_drops", "packet_drops")
def datagrams(rig):
    """iperf3 sends faster than its server reads from a small buffer. Other datagrams find no socket."""
    networks, units = _units_by_protocol(rig, ("IPv4", "IPv6"))
    rig.growth()
    for protocol, network in networks.items():
        server, client = _start_iperf_server(network, units[protocol], protocol)
        units[protocol].run(*client, "--udp", "--bitrate", 0, "--length", 1000, "--window", "4k", "--time", 1)
        server.wait()
        own_sockets(units[protocol], "stray_datagrams", protocol)
    counted, ours = _final_counters(networks), rig.growth()
    for protocol, group in (("IPv4", "Udp"), ("IPv6", "Udp6")):
        full, stray = (counted[protocol][group + name] for name in ("RcvbufErrors", "NoPorts"))
        drops = ours.value("udp_receive_drops_total", unit=units[protocol].name)
        yield ours.row("udp_receive_drops", f"datagrams, {protocol}", drops, full, f"{group}RcvbufErrors")
        true = {"SOCKET_RCVBUFF": full, "NO_SOCKET": stray}
        drops = {reason: ours.value("packet_drops_total", reason=reason, protocol=protocol.lower()) for reason in true}
        yield ours.row(
            "packet_drops", f"datagrams by reason, {protocol}", drops, true, f"{group}RcvbufErrors, {group}NoPorts"
        )


@load("name_lookup_duration")
def silent_name_server(rig):
    unit, settings = rig.unit("resolver", network=rig.network(), cpus=FIRST_CPU), rig.folder / "resolv.conf"
    settings.write_text("nameserver 127.0.0.1\noptions timeout:2 attempts:1\n")
    with_settings = ["unshare", "--mount", "sh", "-c", f'mount --bind {settings} /etc/resolv.conf && exec "$@"', "sh"]
    took = json.loads(unit.run(*with_settings, *programs.SOCKETS, "unanswered_lookups"))["seconds"]
    ours = rig.growth()
    total = ours.value("name_lookup_duration_seconds_sum", unit=unit.name, result="try_again")
    yield ours.row("name_lookup_duration", "time", total, seconds(took), OWN, most_per_hit=took)


@load("name_lookup_duration")
def lookups(rig):
    """A 32-bit library cannot be probed."""
    units = {kind: rig.unit(kind) for kind in ("64-bit", "musl")}
    made = {kind: own_calls(unit, kind, "lookups", 20)[0] for kind, unit in units.items()}
    ours = rig.growth()
    for kind, unit in units.items():
        shown = ours.by("name_lookup_duration_seconds_count", "result", unit=unit.name)
        yield ours.row("name_lookup_duration", f"lookups by result, {kind}", shown, made[kind], OWN)
