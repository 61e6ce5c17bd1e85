"""Describing loaded programs, and naming their code as the kernel does."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perfbpfd.base.errors import HostError
from perfbpfd.host.btf import Btf
from perfbpfd.host.kallsyms import Kallsyms
from perfbpfd.kernel import bpf
from perfbpfd.kernel.program_info import ProgramInfo, program_info

# The kernel cuts a program's own name at this length; BTF may have the rest.
_NAME_LENGTH = 15


@dataclass(frozen=True)
class CodeSymbol:
    name: str
    address: int
    size: int


@dataclass(frozen=True)
class Program:
    id: int
    type: str
    name: str
    tag: str
    subprograms: tuple[CodeSymbol, ...] = ()
    map_ids: tuple[int, ...] = ()


def _function_names(info: ProgramInfo) -> list[str]:
    with contextlib.suppress(HostError):
        if btf := Btf.loaded(info.btf_id) if info.function_type_ids else None:
            return [btf.name_of(type_id) for type_id in info.function_type_ids]
    return [info.name, *["F"] * len(info.tags[1:])]


def describe(program_id: int) -> Program:
    """Raises FileNotFoundError if the program has gone."""
    with bpf.by_id("program", program_id) as handle:
        info = program_info(handle)
    functions = _function_names(info)
    # The first function goes by the whole program's tag, the others by their own.
    tags = [info.tag, *(tag.hex() for tag in info.tags[1:])]
    subprograms = tuple(
        CodeSymbol(f"bpf_prog_{tag}_{function}".removesuffix("" if function else "_"), address, size)
        for tag, function, address, size in zip(tags, functions, info.addresses, info.lengths, strict=False)
    )
    cut = len(info.name) == _NAME_LENGTH and functions[0].startswith(info.name)
    return Program(info.id, info.type, functions[0] if cut else info.name, info.tag, subprograms, info.map_ids)


def loaded_programs() -> Iterator[Program]:
    """One that cannot be described is still listed. Raises PermissionError without CAP_SYS_ADMIN."""
    for program_id in bpf.ids("program"):
        try:
            yield describe(program_id)
        except FileNotFoundError:
            continue
        except OSError:
            yield Program(program_id, "unknown", "", "")


def images() -> list[CodeSymbol]:
    """Trampolines and dispatchers. Only kallsyms lists them, without sizes; none is over a page."""
    try:
        symbols = Kallsyms(Path("/proc/kallsyms").read_bytes()).containing("\t[bpf]")
    except OSError:
        return []
    return [
        CodeSymbol(each.name, each.address, mmap.PAGESIZE) for each in symbols if not each.name.startswith("bpf_prog_")
    ]
