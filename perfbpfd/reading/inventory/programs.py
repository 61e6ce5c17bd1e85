"""Describing the loaded BPF programs, and naming their code as the kernel does."""

from __future__ import annotations

import logging
import mmap
from collections.abc import Iterator

from perfbpfd.base.errors import HostError
from perfbpfd.base.frozen import frozen
from perfbpfd.host.btf import Btf
from perfbpfd.host.kallsyms import Kallsyms
from perfbpfd.kernel import bpf
from perfbpfd.kernel.bpf_structs import OBJ_NAME_LEN
from perfbpfd.kernel.program_info import ProgramInfo, program_info

# What the kernel calls a subprogram that has no BTF.
_NAMELESS_FUNCTION = "F"

log = logging.getLogger(__name__)


@frozen
class CodeSymbol:
    """A piece of machine code that the kernel has made for BPF, under its name in kallsyms."""

    name: str
    address: int
    size: int


@frozen
class Program:
    """A loaded BPF program. Its `tag` is the kernel's hash of its instructions."""

    id: int
    type: str
    name: str
    tag: str
    subprograms: tuple[CodeSymbol, ...] = ()
    map_ids: tuple[int, ...] = ()


def _function_names(info: ProgramInfo) -> list[str]:
    """The name of each of a program's functions: from its BTF, or else as the kernel names them without."""
    if info.function_type_ids:
        try:
            btf = Btf.loaded(info.btf_id)
            return [btf.name_of(type_id) for type_id in info.function_type_ids]
        except (HostError, OSError) as error:
            # The program may just have gone, and libbpf is optional here.
            log.debug("no function names for BPF program %d: %s", info.id, error)
    return [info.name, *(_NAMELESS_FUNCTION for _ in info.tags[1:])]


def _symbol_name(tag: str, function: str) -> str:
    return f"bpf_prog_{tag}_{function}" if function else f"bpf_prog_{tag}"


def describe(program_id: int) -> Program:
    """Ask the kernel about one program. Raises FileNotFoundError if it has gone."""
    with bpf.by_id("program", program_id) as handle:
        info = program_info(handle)
    functions = _function_names(info)
    # The first function goes by the whole program's tag, the others by their own.
    tags = [info.tag, *(tag.hex() for tag in info.tags[1:])]
    subprograms = tuple(
        CodeSymbol(_symbol_name(tag, function), address, size)
        for tag, function, address, size in zip(tags, functions, info.addresses, info.lengths, strict=False)
    )
    # The kernel cuts a program's own name short; BTF may have the rest.
    name_was_cut = len(info.name) == OBJ_NAME_LEN - 1 and functions[0].startswith(info.name)
    name = functions[0] if name_was_cut else info.name
    return Program(info.id, info.type, name, info.tag, subprograms, info.map_ids)


def loaded_programs() -> Iterator[Program]:
    """All programs of the host, even those that cannot be described. Raises PermissionError without CAP_SYS_ADMIN."""
    for program_id in bpf.ids("program"):
        try:
            program = describe(program_id)
        except FileNotFoundError:  # It was unloaded during the walk.
            continue
        except OSError as error:
            log.warning("cannot describe BPF program %d: %s", program_id, error.strerror)
            program = Program(program_id, "unknown", "", "")
        yield program


def images(kallsyms: Kallsyms) -> list[CodeSymbol]:
    """The trampolines and dispatchers: BPF code that is no program.

    Only kallsyms lists them, and without their sizes; none is larger than a page.
    """
    return [
        CodeSymbol(symbol.name, symbol.address, mmap.PAGESIZE)
        for symbol in kallsyms.containing("\t[bpf]")
        if not symbol.name.startswith("bpf_prog_")
    ]
