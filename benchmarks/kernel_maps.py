"""The kernel memory of the first release's bundled probes at rest, as Linux 6.12 reports it for each map."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from perfbpfd import Engine

PROBES = [
    "block_io_duration", "cpu_throttle_duration", "execs", "ext4_duration", "failed_opens", "fault_signals", "forks",
    "fsync_duration", "module_loads", "oom_kills", "packet_drops", "page_cache_adds", "reclaim_stall", "runqueue_wait",
    "softirq_duration", "syscall_errors", "tcp_accept_wait", "tcp_resets_received", "tcp_retransmits",
    "udp_receive_drops", "xfs_duration",
]  # fmt: skip
# The target in megabytes, by the number of possible CPUs.
TARGETS = {2: 20, 128: 40}


def _all_maps() -> int:
    listing = subprocess.check_output(["bpftool", "-j", "map"])
    return sum(each["bytes_memlock"] for each in json.loads(listing) if each["name"].startswith("pb_"))


def _in_guest() -> None:
    subprocess.run(["modprobe", "-a", "ext4", "xfs"], check=True)
    with Engine() as engine:
        engine.apply(json.dumps({"inventory": False, "include": PROBES}))
        expect("the probes that are attached", engine.snapshot().value("perfbpfd_probe_up"), len(PROBES))
        possible = Path("/sys/devices/system/cpu/possible").read_text().strip()
        Path(os.environ["OUT"], "maps.json").write_text(json.dumps([possible, _all_maps() / 1e6]))


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    for cpus, target in TARGETS.items():
        options = ("--kernel", tools.NEWER_KERNEL, "--host-compiler", "--cpus", str(cpus), "--online", "1")
        tools.in_guest("kernel_maps", program, *options)
        possible, size = json.loads((folder / "maps.json").read_text())
        expect("the possible CPUs", possible, f"0-{cpus - 1}")
        yield Row(f"kernel maps of 21 bundled probes, {cpus} CPUs", "MB", {"perfbpfd": size}, str(target), target)


if __name__ == "__main__":
    _in_guest()
