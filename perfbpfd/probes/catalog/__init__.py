"""The bundled probes: one ordinary configuration file per probe, named after it."""

from __future__ import annotations

from pathlib import Path

# What runs with no configuration, and what `include: [default]` means. These hooks fire rarely, and cost little.
DEFAULT = ("forks", "execs", "fault_signals", "oom_kills", "tcp_retransmits")


def bundled() -> dict[str, Path]:
    """The file of each bundled probe, by the probe's name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
