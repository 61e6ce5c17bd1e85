"""Java methods, from the JVM's own record of each."""

from __future__ import annotations

import bisect
import contextlib
import re

from perfbpfd.outputs.export.profile import Frame
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.frames import packed
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.runtimes.hotspot.freeing import Freeing
from perfbpfd.reading.stacks.runtimes.hotspot.streams import Stream, line_starts
from perfbpfd.reading.stacks.runtimes.hotspot.structs import Structs, Unreadable

_HAS_LINES = 1
_LONGEST_NAME = 512
# A hidden class, such as a lambda's, has its address in its name. That would differ in each process.
_ADDRESS_IN_NAME = re.compile(r"[+/]0x[0-9a-f]+$")


def _symbol(structs: Structs, address: int) -> str:
    length = min(structs.read("Symbol::_length", address), _LONGEST_NAME)
    content = structs.memory.read(address + structs.place("Symbol::_body"), length)
    if not content or b"\0" in content:
        raise Unreadable
    # Java keeps each half of a surrogate pair as a character of its own.
    with contextlib.suppress(UnicodeError):
        return content.decode(errors="surrogatepass").encode("utf-16", "surrogatepass").decode("utf-16")
    return content.decode(errors="replace")


class Method:
    """Making one raises Unreadable if there is no method at the address."""

    def __init__(self, structs: Structs, freeing: Freeing, address: int) -> None:
        memory, constant = structs.memory, structs.read("Method::_constMethod", address)
        head = memory.read(constant, structs.sizes["ConstMethod"])
        pool = structs.within(head, "ConstMethod::_constants")
        holder = structs.read("ConstantPool::_pool_holder", pool)

        def in_pool(index: int) -> str:
            return _symbol(structs, memory.number(pool + structs.sizes["ConstantPool"] + WORD * index))

        owner = _ADDRESS_IN_NAME.sub("", _symbol(structs, structs.read("Klass::_name", holder)))
        self._name = f"{owner.replace('/', '.')}.{in_pool(structs.within(head, 'ConstMethod::_name_index'))}"
        if structs.has("ConstantPool::_source_file_name_index"):
            source = structs.read("ConstantPool::_source_file_name_index", pool)
        else:
            source = structs.read("InstanceKlass::_source_file_name_index", holder)
        self._source = owner[: owner.rfind("/") + 1] + in_pool(source) if source else ""
        first = constant + len(head)
        # The addresses of its bytecodes. The table of lines follows them.
        self.bytecodes = range(first, first + structs.within(head, "ConstMethod::_code_size"))
        self._lines: list[tuple[int, int]] = []
        if structs.within(head, structs.first_of("ConstMethod::_flags", "ConstMethod::_flags._flags")) & _HAS_LINES:
            end = constant + WORD * structs.within(head, "ConstMethod::_constMethod_size")
            with contextlib.suppress(IndexError):
                table = memory.read(self.bytecodes.stop, end - self.bytecodes.stop)
                self._lines = line_starts(Stream(table, structs.version))
        self.holds_since = freeing.holds_since(address, (self._name, constant), is_code=False)
        self._frames: dict[int, PackedStack] = {}

    def frame(self, bytecode: int) -> PackedStack:
        """At so many bytes into its bytecodes. Outside them, it has no line."""
        count = bisect.bisect(self._lines, bytecode, key=lambda start: start[0])
        line = self._lines[count - 1][1] if count and bytecode < len(self.bytecodes) else 0
        if line not in self._frames:
            self._frames[line] = packed(Frame(self._name, source=self._source, line=max(line, 0)))
        return self._frames[line]
