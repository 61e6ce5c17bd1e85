"""The bundled probes: one ordinary configuration file per probe, named after it.

A file may have further probes, its *companions*, for those of its metrics that need other hooks.
"""

from __future__ import annotations

from pathlib import Path

# What runs with no configuration, and what `include: [default]` means. None has a hook on the path of every
# system call, packet or switch of tasks.
DEFAULT = (
    *("cpu_profile", "cpu_throttle_duration", "reclaim_stall", "oom_kills"),
    *("block_io_duration", "disk_traffic", "fsync_duration"),
    *("tcp_connect_duration", "tcp_listen_overflows", "tcp_retransmits"),
    *("forks", "execs", "fault_signals"),
)


def bundled() -> dict[str, Path]:
    """The file of each bundled probe, by the probe's name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
