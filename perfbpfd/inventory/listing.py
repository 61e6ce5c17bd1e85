"""All that `perfbpfd programs` shows."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from perfbpfd.inventory.programs import images, loaded_programs
from perfbpfd.kernel import bpf


def _holders() -> dict[int, list[dict[str, Any]]]:
    """By program, the processes with a descriptor for it or for a link to it."""
    import psutil

    found: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for process in psutil.process_iter(["name"]):
        held: set[int] = set()
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{process.pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{process.pid}/fd/{fd}").startswith("anon_inode:bpf"):
                        info = Path(f"/proc/{process.pid}/fdinfo/{fd}").read_text(errors="replace")
                        held.update(map(int, re.findall(r"^prog_id:\s*(\d+)", info, re.MULTILINE)))
        for program_id in held:
            found[program_id].append({"pid": process.pid, "name": process.info["name"]})
    return found


def _map_bytes(map_id: int) -> int:
    try:
        with bpf.by_id("map", map_id) as handle:
            return bpf.charged_memory(handle)
    except OSError:
        return 0


def listing() -> dict[str, Any]:
    """Raises PermissionError without CAP_SYS_ADMIN."""
    programs, holders = list(loaded_programs()), _holders()
    return {
        "programs": [
            {
                **asdict(program),
                "subprograms": [{**asdict(each), "address": hex(each.address)} for each in program.subprograms],
                "map_bytes": sum(map(_map_bytes, program.map_ids)),
                "processes": holders.get(program.id, []),
            }
            for program in programs
        ],
        "trampolines": [{"name": image.name, "address": hex(image.address)} for image in images()],
    }
