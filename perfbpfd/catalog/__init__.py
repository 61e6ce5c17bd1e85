"""The bundled probes: one ordinary configuration file each, named after its probe."""

from __future__ import annotations

from pathlib import Path

# What runs with no configuration, and what `include: [default]` means: rare events, and cheap.
DEFAULT = ("forks", "execs", "fault_signals", "oom_kills", "tcp_retransmits")


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
