"""Reads a compiled BPF object as far as the configuration needs it: its programs, and the hooks that they name.

What is wrong inside the file is no fault of the configuration. It becomes the spec's `fault`, which fails one probe.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import HostError, Place, Problem, suggest
from perfbpfd.base.memfd import create_memfd
from perfbpfd.base.shapes import Node
from perfbpfd.host.elf.libelf import ElfFile
from perfbpfd.kernel import elf_structs as elf
from perfbpfd.probes.config import files
from perfbpfd.probes.config.spec import ObjectSpec, Targets
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.sections import read_section

MAX_OBJECT_BYTES = 32 << 20
_ELF_MAGIC = b"\x7fELF"
_HOW_TO_BUILD = "build it with: clang -g -O2 -target bpf -c NAME.bpf.c"
# In the header of a file, the byte that tells its byte order, and its value for a big-endian one.
_BYTE_ORDER, _BIG_ENDIAN = 5, b"\x02"

Hooks = tuple[tuple[str, Targets], ...]


def _content(path: str) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise Problem("this is no ordinary file", "name the object itself")
    try:
        content = files.read(path, MAX_OBJECT_BYTES)
    except OSError as error:
        raise Problem(f"cannot read it: {error.strerror}", "check the path and its permissions") from None
    if len(content) > MAX_OBJECT_BYTES:
        raise Problem(f"it is larger than {MAX_OBJECT_BYTES >> 20} MiB", "shrink it with: llvm-strip -g")
    return content


def _check_header(content: bytes) -> None:
    if not content.startswith(_ELF_MAGIC):
        raise Problem("is no BPF object: it is not an ELF file", _HOW_TO_BUILD)
    if content[_BYTE_ORDER : _BYTE_ORDER + 1] == _BIG_ENDIAN:
        raise Problem("is for another architecture: it is big-endian", _HOW_TO_BUILD)
    header = elf.FileHeader.from_buffer_copy(content.ljust(ctypes.sizeof(elf.FileHeader), b"\0"))
    if len(content) >= ctypes.sizeof(header) and header.e_machine != elf.EM_BPF:
        machine = elf.MACHINES.get(header.e_machine, f"the ELF machine {header.e_machine}")
        raise Problem(f"is for another architecture: it has code for {machine}, not for BPF", _HOW_TO_BUILD)
    if len(content) < max(header.e_shoff + header.e_shnum * header.e_shentsize, ctypes.sizeof(header)):
        raise Problem(f"is cut short: it ends after {len(content):,} bytes", "copy or build it again")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _parse(content: bytes) -> ObjectSpec:
    """Raises Problem, or ValueError if libelf finds it damaged."""
    _check_header(content)
    fd = create_memfd("object")
    os.write(fd, content)
    file = ElfFile(fd)
    try:
        sections = {section.number: section for section in file.sections()}
        by_name = {section.name: section for section in sections.values()}
        if ".BTF" not in by_name or ".symtab" not in by_name:
            raise Problem("has no BTF or no symbols", f"{_HOW_TO_BUILD}, and strip it only with llvm-strip -g")
        table, names = file.content(by_name[".symtab"].number), file.content(by_name[".symtab"].header.sh_link)
        licence = file.content(by_name["license"].number).partition(b"\0")[0] if "license" in by_name else b""
    finally:
        file.close_descriptor()
    programs = {}
    for symbol in (elf.SymbolEntry * (len(table) // ctypes.sizeof(elf.SymbolEntry))).from_buffer_copy(table):
        section = sections.get(symbol.st_shndx)
        # The functions in .text are subprograms.
        if symbol.st_info & 0xF == elf.STT_FUNC and section and section.name != ".text":
            name = names[symbol.st_name : names.find(b"\0", symbol.st_name)]
            programs[name.decode(errors="replace")] = section.name
    return ObjectSpec(content, _sha256(content), tuple(programs.items()), licence)


def read_object(path: str) -> ObjectSpec:
    """Raises Problem only if the file cannot be read at all."""
    content = _content(path)
    try:
        return files.once(_parse, content)
    except Problem as problem:
        fault = (f"{path} {problem.message}", *problem.hints)
    except ValueError as error:
        fault = (f"{path} is damaged: {error}", "copy or build it again")
    except (OSError, HostError) as error:
        raise Problem(f"cannot read it: {error}") from None
    return ObjectSpec(content, files.once(_sha256, content), fault=fault)


def _section_targets(function: str, section: str, place: Place) -> Targets | None:
    """The hook that a section names, if a program may go there unasked. Raises Problem."""
    kind, target = read_section(section)
    if kind is None or not target or sources()[kind.source].changes_traffic:
        return None
    source, problems = sources()[kind.source], list[Problem]()
    name = source.target().read(Node(target, place), problems)
    if problems:
        message = f'the section "{section:.100}" of {function} names no hook: {problems[0].message}'
        raise Problem(message, "name its hook under `attach`")
    source.check(name, source.returns)
    return Targets(source.name, (name,), place=place)


def _why_unattached(function: str, section: str) -> str:
    kind, _ = read_section(section)
    if kind is None:
        return f'{function} is not attached: programs of the section "{section:.100}" cannot run here'
    if sources()[kind.source].changes_traffic:
        return (
            f"{function} is not attached: it can change what the host does, so `attach` must name its hook, "
            f"as in {function}: {{{kind.source}: ...}}"
        )
    return f'{function} is not attached: neither its section "{section:.100}" nor `attach` names a hook'


def _check_named(spec: ObjectSpec, named: Mapping[str, Sequence[Targets]]) -> None:
    """A program at a hook of another kind would take its context for what it is not."""
    sections = dict(spec.sections)
    for function, hooks in named.items():
        if function not in sections:
            raise Problem(f'the object has no program "{function}"', suggest(function, sections))
        kind, _ = read_section(sections[function])
        for targets in hooks:
            if kind and targets.source not in kind.fitting_sources:
                message = (
                    f'{function} is in the section "{sections[function]:.100}", which does not fit {targets.source}'
                )
                raise Problem(message, "use " + " or ".join(kind.fitting_sources))


def with_hooks(
    spec: ObjectSpec,
    named: Mapping[str, Sequence[Targets]],
    place: Place,
    own_section: Callable[[str], Targets | None] = lambda section: None,
) -> tuple[ObjectSpec, Hooks]:
    """Each program's hooks: those that `attach` has `named`, or else the one in its section's name.

    `own_section` reads the sections of another tool, which libbpf does not know. The spec gains a warning for each
    program that is left without a hook, or a fault.
    """
    if spec.fault:
        return spec, ()
    hooks: list[tuple[str, Targets]] = []
    warnings = []
    try:
        _check_named(spec, named)
        for function, section in spec.sections:
            if function in named:
                hooks += ((function, targets) for targets in named[function])
            elif targets := own_section(section) or _section_targets(function, section, place):
                hooks.append((function, targets))
            elif not section.startswith("?"):
                warnings.append((function, _why_unattached(function, section)))
        if not hooks:
            reasons = (warning for _, warning in warnings)
            raise Problem("none of the object's programs has a hook", *reasons, "name one under `attach`")
    except Problem as problem:
        return replace(spec, fault=(problem.message, *problem.hints)), ()
    return replace(spec, unattached=tuple(warnings)), tuple(hooks)
