"""The blocks of the arena in which programs put together the records of user stacks."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.layout.records import RecordLayout
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.language.layout import WORD, Layout, power_of_two
from perfbpfd.reading.stacks import record

# A stack is copied in pieces that never cross a page. The last may begin just below the most bytes.
PIECE = 4096
# Of the prelude's struct stack_work.
WORK_WORDS = 9
# Programs may be preempted while they hold a block.
_LEAST_BLOCKS, _BLOCKS_PER_CPU = 32, 2


@frozen
class UserStacks:
    """What a probe that sends user stacks needs. `key` is its profile's, if that has labels or the kernel's stack."""

    key: RecordLayout | None
    block: Layout
    blocks: int


def lay_out_user_stacks(key: RecordLayout | None, key_words: int, machine: str, cpus: int) -> UserStacks:
    """A block is a lock, room to work in, and then a record as it is sent."""
    block = Layout("stack_block")
    block.add("busy")
    block.add("work", WORK_WORDS)
    block.add("interpreted", record.MOST_INTERPRETED)
    block.add("head", inner=record.head(CONVENTIONS[machine]))
    block.add("key", key_words)
    block.add("bytes", (record.MOST_BYTES + max(PIECE, WORD * record.MOST_INTERPRETED)) // WORD)
    block.align()
    return UserStacks(key, block, max(_LEAST_BLOCKS, _BLOCKS_PER_CPU * power_of_two(cpus)))
