"""The record in which a program sends a user's stack: this head, then a key, and then the stack.

If the program has walked the stack itself, that is the checksum of its rules and then a word for each frame: the
address after its instruction, and above that its size in words. Otherwise it is a copy of the stack's bytes. Either may
be followed by the words for an interpreter's frames.
"""

from __future__ import annotations

from perfbpfd.kernel.registers import Registers
from perfbpfd.probes.language.layout import WORD, Layout

# The most bytes of a stack that are copied. A whole record must stay below 64 KiB.
MOST_BYTES = 48 << 10
# The copy begins this far below the stack pointer, where a function that calls nothing may keep registers.
RED_ZONE = 128
# For so many calls under a return probe, the record has the return address that the kernel has replaced.
MOST_RETURNS = 8
# The most frames that a program walks itself.
MOST_WALKED = 128
ADDRESS_BITS = 48
# The most words for an interpreter's frames, a power of two.
MOST_INTERPRETED = 512

# The head of the other kind of record, which describes an interpreted function. Its time is 0.
DESCRIPTION = Layout("description_head")
for _name in ("time", "size", "family", "identity"):
    DESCRIPTION.add(_name)


def head(registers: Registers) -> Layout:
    struct = Layout("stack_head")
    struct.add("time")
    struct.add("pid")
    # The number by which an event asks for the stack, and its weight in a profile. Each is 0 if there is none.
    struct.add("ticket")
    struct.add("weight")
    # The id under which to keep the stack for a later record. Or, in that one, the id that stands for its stack.
    struct.add("keep_as")
    struct.add("kept_as")
    # The address at which a copy begins, or 0 in a kernel thread. And the bytes that the stack has in the record.
    struct.add("base")
    struct.add("size")
    # So many words at the end of those are for an interpreter's frames.
    struct.add("interpreted")
    # The same number in a process and in its forks, until they exec. And where its walk stopped, or 0 if it did not.
    struct.add("family")
    struct.add("stopped_at")
    # In a return probe the function has left the stack. Its address is given here, if it is known.
    struct.add("has_returned")
    struct.add("function")
    struct.add("registers", registers.size // WORD)
    # Pairs of the stack pointer at a function's entry and its true return address.
    struct.add("returns", 2 * MOST_RETURNS)
    return struct
