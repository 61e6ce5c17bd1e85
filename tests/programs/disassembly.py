"""Machine code, as objdump reads it."""

import bisect
import re
import subprocess
import tempfile
from typing import NamedTuple

_LINE = re.compile(r"^ *([0-9a-f]+):\t([0-9a-f ]+)\t(.*)$", re.MULTILINE)
_DIRECT_BRANCH = re.compile(r"\b(?:j[a-z]+|call|loop[a-z]*) +0x([0-9a-f]+)$")
_TIED_TO_ITS_ADDRESS = re.compile(r"%rip|\b(j[a-z]+|call|loop[a-z]*|syscall|xbegin|ud2|int3|hlt|bad)\b")
_BRANCH = re.compile(r"\b(j[a-z]+|call|ret)\b")
_SHRINKS_STACK = re.compile(r"pop |leave|add +\$0x[0-9a-f]{1,8},%rsp")
_LONGEST_INSTRUCTION = 15
# Whatever comes before them, objdump is in step again after these.
_NOPS = b"\x90" * _LONGEST_INSTRUCTION


class Instruction(NamedTuple):
    """`offset` and `target` are offsets in the file. Only a direct jump or call has a target."""

    offset: int
    length: int
    text: str
    target: int | None

    @property
    def is_call(self):
        return "call" in self.text.split()

    @property
    def is_branch(self):
        return bool(_BRANCH.search(self.text))

    @property
    def shrinks_stack(self):
        return bool(_SHRINKS_STACK.match(self.text))

    @property
    def works_anywhere(self):
        return not _TIED_TO_ITS_ADDRESS.search(self.text)


def disassemble(path, symbols):
    """The instructions of each symbol. objdump gets only their bytes, since a large file would take it minutes."""
    symbols, starts = list(symbols), []
    with path.open("rb") as file, tempfile.NamedTemporaryFile() as excerpts:
        for symbol in symbols:
            starts.append(excerpts.tell())
            file.seek(symbol.offset)
            excerpts.write(file.read(symbol.size or _LONGEST_INSTRUCTION) + _NOPS)
        excerpts.write(_NOPS)
        excerpts.flush()
        options = ["--disassemble-all", "--disassemble-zeroes", "--insn-width=16", "-bbinary", "-mi386:x86-64"]
        listing = subprocess.check_output(["objdump", *options, excerpts.name], text=True)
    found = {symbol: [] for symbol in symbols}
    for line in _LINE.finditer(listing if symbols else ""):
        position, text = int(line[1], 16), line[3].strip()
        index = bisect.bisect(starts, position) - 1
        symbol, shift = symbols[index], symbols[index].offset - starts[index]
        if position - starts[index] < max(symbol.size, 1):
            branch = _DIRECT_BRANCH.search(text)
            target = (int(branch[1], 16) + shift) % 2**64 if branch else None
            found[symbol].append(Instruction(position + shift, len(line[2].split()), text, target))
    return found
