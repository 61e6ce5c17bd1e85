"""The messages of the libbpf child: an object, and what it is once libbpf has made it fit this kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from perfbpfd.kernel.bpf import MapSpec


@dataclass
class Request:
    """An object, and the names of the sections that its programs lie in."""

    content: bytes
    sections: set[str]


@dataclass
class RelocatedMap:
    """One map. `fd` is the number by which the programs' code names it."""

    fd: int
    spec: MapSpec
    # Those fields of BPF_MAP_CREATE that the spec lacks.
    further: dict[str, int]
    # For a section of global variables: its name, and its content unless that is all zeros.
    section: str = ""
    content: bytes = b""
    # For a map of maps or of programs: by key, the name of the one that it begins with there.
    slots: dict[bytes, str] = field(default_factory=dict)
    was_to_be_pinned: bool = False


@dataclass
class RelocatedProgram:
    """One program with its subprograms, and arrays of the kernel's FuncInfo and LineInfo for them."""

    code: bytes
    functions: bytes
    lines: bytes


@dataclass
class Relocated:
    """The whole object."""

    btf: bytes
    maps: list[RelocatedMap]
    programs: dict[str, RelocatedProgram]
    # By a function's name and an instruction's place in it: the type or field for which the kernel has no match.
    unmatched: dict[tuple[str, int], str]
    libbpf_version: tuple[int, int]


@dataclass
class Refusal:
    """libbpf has given up, with this errno and these warnings."""

    errno: int
    warnings: list[str]
