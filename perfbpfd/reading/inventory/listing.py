"""The data that `perfbpfd programs` shows: each loaded program, its memory, and the processes that hold it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from perfbpfd.host.kallsyms import Kallsyms
from perfbpfd.host.reading import link_target, names_in, read_if_allowed, read_public
from perfbpfd.kernel import bpf
from perfbpfd.reading.inventory.programs import Program, images, loaded_programs


def _programs_held_by(pid: int) -> set[int]:
    """The ids of the programs that a process has a descriptor or a link for. It may end, or be closed to this one."""
    program_ids: set[int] = set()
    for fd in names_in(f"/proc/{pid}/fd"):
        if (link_target(f"/proc/{pid}/fd/{fd}") or "").startswith("anon_inode:bpf"):
            info = os.fsdecode(read_if_allowed(Path(f"/proc/{pid}/fdinfo/{fd}")) or b"")
            program_ids.update(map(int, re.findall(r"^prog_id:\s*(\d+)", info, re.MULTILINE)))
    return program_ids


def _holders() -> dict[int, list[dict[str, Any]]]:
    """The processes that hold each program, by its id."""
    import psutil

    holders: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for process in psutil.process_iter(["name"]):
        for program_id in _programs_held_by(process.pid):
            holders[program_id].append({"pid": process.pid, "name": process.info["name"]})
    return holders


def _map_bytes(map_id: int) -> int:
    try:
        with bpf.by_id("map", map_id) as handle:
            return bpf.charged_memory(handle)
    except (FileNotFoundError, PermissionError):  # It has gone, or a security policy keeps it from this process.
        return 0


def _entry(program: Program, holders: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        **asdict(program),
        "subprograms": [{**asdict(symbol), "address": hex(symbol.address)} for symbol in program.subprograms],
        "map_bytes": sum(map(_map_bytes, program.map_ids)),
        "processes": holders,
    }


def listing() -> dict[str, Any]:
    """The programs and the trampolines, ready for JSON. Raises PermissionError without CAP_SYS_ADMIN."""
    programs = list(loaded_programs())
    holders = _holders()
    kallsyms = Kallsyms(read_public(Path("/proc/kallsyms")) or b"")
    return {
        "programs": [_entry(program, holders.get(program.id, [])) for program in programs],
        "trampolines": [{"name": image.name, "address": hex(image.address)} for image in images(kallsyms)],
    }
