"""Compiling a user's own bcc program, with every complaint traced to the user's line."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from perfbpfd.base.errors import Place, ProbeError, Reason, suggest
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders import includes
from perfbpfd.compiling.loaders.bcc_types import code_of, table_from_bcc, with_markers
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.cache import Cache, cache_key
from perfbpfd.compiling.loaders.tables import Table
from perfbpfd.compiling.loaders.toolchain import CompileError, Compiler, CompilerFailure
from perfbpfd.host.btf import Btf
from perfbpfd.kernel.instructions import code_from_hex
from perfbpfd.probes.config.spec import ProgramSpec

# bcc rewrites the source and adds lines, so each line carries its own number in a comment.
_LINE_MARK = re.compile(r" //@(\d+)@")
_LISTED_FUNCTION = re.compile(r"Disassembly of (?:function |section \.bpf\.fn\.)(\w+)")
_LISTED_INSTRUCTION = re.compile(r" *(\d+):\t")
# One of clang's errors, and the line of source that it prints below.
_ERROR = re.compile(
    r"^(?:(?P<file>\S+?):(?P<line>\d+):\d+: )?(?:fatal )?error: (?P<message>.*)\n?(?P<source>.*)", re.MULTILINE
)


@frozen
class Compiled:
    """What bcc made of a user's program."""

    program: ProgramSpec
    functions: Mapping[str, Bytecode]
    tables: list[Table]
    # Whether it depends on no file that could change without a change of `program`.
    is_self_contained: bool

    @classmethod
    def from_bcc(cls, program: ProgramSpec, result: dict[str, Any]) -> Compiled:
        """Read the JSON from the compiler, with `lines` added; the cache holds the same."""
        functions = {}
        for name, code in result["functions"].items():
            lines = {index: _source_line(program, number) for index, number in result["lines"].get(name, ())}
            functions[name] = Bytecode(code_from_hex(code), lines, generated=False)
        btf = Btf.from_bytes(bytes.fromhex(result["btf"])) if result["btf"] else None
        tables = [table_from_bcc(table, program.text, btf) for table in result["tables"]]
        return cls(program, functions, tables, includes.is_self_contained(program))

    def has_source_of(self, program: ProgramSpec) -> bool:
        """Whether it was compiled from the same texts. Hooks, metrics and help have no bearing on the code."""
        own = self.program
        return (own.path, own.text, own.headers) == (program.path, program.text, program.headers)

    def function(self, name: str, place: Place) -> Bytecode:
        """The code of a function. `place` is where the configuration names it."""
        if name not in self.functions:
            message = f'{self.program.path} has no function "{name}"'
            raise ProbeError(Reason.COMPILE, message, suggest(name, self.functions), place=place)
        return self.functions[name]


def _source_line(program: ProgramSpec, number: int) -> tuple[Place, str]:
    """The place and the text of a line of the program. The text is empty if there is no such line."""
    lines = program.text.split("\n")
    text = lines[number - 1].strip() if 1 <= number <= len(lines) else ""
    return Place(program.path, number), text


def _with_line_marks(text: str) -> str:
    marked = []
    for number, line in enumerate(text.split("\n"), 1):
        # A comment after a backslash would cut a macro short.
        marked.append(f"{line}\n" if line.endswith("\\") else f"{line} //@{number}@\n")
    return "".join(marked)


def _instruction_lines(listing: str) -> dict[str, list[tuple[int, int]]]:
    """For each function in bcc's listing: the instructions at which lines of source begin, with their numbers."""
    by_function: dict[str, list[tuple[int, int]]] = {}
    current_function: list[tuple[int, int]] = []
    line_number = 0
    for line in listing.splitlines():
        if heading := _LISTED_FUNCTION.match(line):
            current_function = by_function.setdefault(heading[1], [])
        elif mark := _LINE_MARK.search(line):
            line_number = int(mark[1])
        elif line_number and (instruction := _LISTED_INSTRUCTION.match(line)):
            current_function.append((int(instruction[1]), line_number))
            line_number = 0
    return by_function


def _explain(program: ProgramSpec, error: CompileError) -> ProbeError:
    """The first thing that the compiler complains of, at its place in the user's files."""
    if isinstance(error, CompilerFailure):
        return error.for_probe()
    messages = str(error)
    found = _ERROR.search(messages)
    if not found:
        last_lines = messages.splitlines()[-3:]
        return ProbeError(Reason.COMPILE, "the program does not compile", *last_lines, place=Place(program.path))
    # bcc calls the program itself main.c.
    if found["file"] and not found["file"].endswith("main.c"):
        place, text = Place(found["file"], int(found["line"])), found["source"].strip()
    else:
        mark = _LINE_MARK.search(found["source"])
        place, text = _source_line(program, int(mark[1] if mark else found["line"] or 0))
    return ProbeError(Reason.COMPILE, found["message"], text, place=place)


def _has_kernel_headers() -> bool:
    places = (
        os.environ.get("BCC_KERNEL_SOURCE", ""),
        f"/lib/modules/{os.uname().release}/build",
        "/sys/kernel/kheaders.tar.xz",
    )
    return any(map(os.path.exists, places))


def _needs_kernel_headers(program: ProgramSpec, include: includes.Include) -> ProbeError:
    return ProbeError(
        Reason.HEADERS,
        f"including {include.name} needs the kernel's headers",
        f"install them with: apt install linux-headers-{os.uname().release}",
        "or drop the #include: integer types, struct pt_regs and TASK_COMM_LEN need none",
        place=Place(program.path, include.line),
    )


def _refuse_usdt_arguments(program: ProgramSpec) -> None:
    """bcc reads them with code that only its own attaching writes, and without that code the call gives 0."""
    if found := re.search(r"\bbpf_usdt_readarg(_p)?\s*\(", code_of(program.text)):
        place, _ = _source_line(program, program.text.count("\n", 0, found.start()) + 1)
        raise ProbeError(
            Reason.UNSUPPORTED,
            "bpf_usdt_readarg works only where bcc itself attaches the program, and here bcc only compiles",
            "use a `usdt` probe, whose arguments are arg0, arg1 and so on, or BPF_USDT in a compiled object",
            place=place,
        )


def _cache_key(program: ProgramSpec) -> str | None:
    """The program's key in the cache. Included files can change unseen, so a program that has any is not cached."""
    if includes.includes_anything(program.text):
        return None
    kernel = os.uname()
    # The first part names the form of the compiler's result. Change it whenever that form changes.
    return cache_key("with BTF", program.text, kernel.release, kernel.version, kernel.machine)


def compile_program(
    program: ProgramSpec, cache: Cache, compiler: Compiler, previous: Compiled | None = None
) -> Compiled:
    """Compile a program, unless the cache or `previous`, the probe's last result, is still right for it."""
    if previous and not previous.has_source_of(program):
        previous = None
    if previous and previous.is_self_contained:
        return previous

    _refuse_usdt_arguments(program)
    key = _cache_key(program)
    cached: Compiled | None = cache.get(key, lambda content: Compiled.from_bcc(program, content)) if key else None
    if cached:
        return cached

    kernel_includes = [include for include in includes.includes_in(program.text) if include.is_of_kernel]
    if kernel_includes and not _has_kernel_headers():
        # The headers have been removed since, but the kernel that they described is still running.
        if previous:
            return previous
        raise _needs_kernel_headers(program, kernel_includes[0])

    source = _with_line_marks(with_markers(includes.with_absolute_includes(program)))
    try:
        result, listing = compiler.run(source, headers=bool(kernel_includes), listing=True)
    except CompileError as error:
        raise _explain(program, error) from None
    result["lines"] = _instruction_lines(listing)
    if key:
        cache.put({key: result})
    return Compiled.from_bcc(program, result)
