"""Compiling a user's own bcc program, with every complaint traced to the user's line."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from perfbpfd.base.errors import PRIVILEGE_REMEDY, Place, ProbeError, Reason, suggest
from perfbpfd.base.text import digest
from perfbpfd.config.spec import ProgramSpec
from perfbpfd.loaders.bytecode import Bytecode
from perfbpfd.loaders.cache import Cache
from perfbpfd.loaders.tables import Table
from perfbpfd.loaders.toolchain import CompileError, run_bcc

# bcc rewrites the source and adds lines, so each line carries its own number in a comment.
_MARK = re.compile(r" //@(\d+)@")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])(.*?)[>"]', re.MULTILINE)


@dataclass(frozen=True)
class Compiled:
    program: ProgramSpec
    made: dict[str, Any]

    @property
    def tables(self) -> list[Table]:
        return [Table.from_bcc(table) for table in self.made["tables"]]

    def function(self, name: str, place: Place) -> Bytecode:
        functions = self.made["functions"]
        if name not in functions:
            raise ProbeError(
                Reason.COMPILE,
                f'{self.program.path} has no function "{name}"',
                suggest(name, functions),
                place=place,
            )
        lines = {at: _line(self.program, number) for at, number in self.made["lines"].get(name, ())}
        return Bytecode(bytes.fromhex(functions[name]), lines, generated=False)


def _line(program: ProgramSpec, number: int) -> tuple[Place, str]:
    return Place(program.path, number), "".join(program.text.split("\n")[number - 1 : number]).strip()


def _marked(program: ProgramSpec) -> str:
    def beside_the_file(found: re.Match[str]) -> str:
        path = os.path.join(os.path.dirname(os.path.abspath(program.path)), found[2])
        return f'#include "{path}"' if found[1] == '"' and os.path.exists(path) else found[0]

    lines = _INCLUDE.sub(beside_the_file, program.text).split("\n")
    return "".join(f"{line}\n" if line.endswith("\\") else f"{line} //@{n}@\n" for n, line in enumerate(lines, 1))


def _instruction_lines(listing: str) -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    current: list[tuple[int, int]] = []
    number = 0
    for line in listing.splitlines():
        if heading := re.match(r"Disassembly of (?:function |section \.bpf\.fn\.)(\w+)", line):
            current = found.setdefault(heading[1], [])
        elif mark := _MARK.search(line):
            number = int(mark[1])
        elif number and (instruction := re.match(r" *(\d+):\t", line)):
            current.append((int(instruction[1]), number))
            number = 0
    return found


def _complaint(program: ProgramSpec, said: str) -> ProbeError:
    if "could not open bpf map" in said and "not permitted" in said:
        return ProbeError(Reason.PERMISSION, "bcc may not create the program's maps", PRIVILEGE_REMEDY)
    found = re.search(r"^(?:(\S+?):(\d+):\d+: )?(?:fatal )?error: (.*)\n?(.*)", said, re.MULTILINE)
    if not found:
        return ProbeError(
            Reason.COMPILE, "the program does not compile", *said.splitlines()[-3:], place=Place(program.path)
        )
    file, number, message, echoed = found.groups()
    if file and not file.endswith("main.c"):
        return ProbeError(Reason.COMPILE, message, echoed.strip(), place=Place(file, int(number)))
    mark = _MARK.search(echoed)
    place, text = _line(program, int(mark[1] if mark else number or 0))
    return ProbeError(Reason.COMPILE, message, text, place=place)


def _need_headers(program: ProgramSpec, include: re.Match[str]) -> None:
    release = os.uname().release
    folders = (
        os.environ.get("BCC_KERNEL_SOURCE", ""),
        f"/lib/modules/{release}/build",
        "/sys/kernel/kheaders.tar.xz",
    )
    if not any(map(os.path.exists, folders)):
        raise ProbeError(
            Reason.HEADERS,
            f"including {include[2]} needs the kernel's headers",
            f"install them with: apt install linux-headers-{release}",
            "or drop the #include: integer types, struct pt_regs and TASK_COMM_LEN need none",
            place=Place(program.path, program.text.count("\n", 0, include.start()) + 1),
        )


def compile_program(program: ProgramSpec, cache: Cache) -> Compiled:
    includes = list(_INCLUDE.finditer(program.text))
    of_kernel = [found for found in includes if found[1] == "<" and not found[2].startswith("bcc/")]
    # Included files can change unseen, so a program that has any is not cached.
    key = None if includes else digest(program.text, tuple(os.uname())[2:])
    made = cache.get(key) if key else None
    if made is None:
        if of_kernel:
            _need_headers(program, of_kernel[0])
        try:
            made, said = run_bcc(_marked(program), headers=bool(of_kernel), listing=True)
        except CompileError as error:
            raise _complaint(program, str(error)) from None
        made["lines"] = _instruction_lines(said)
        cache.put({key: made} if key else {})
    return Compiled(program, made)
