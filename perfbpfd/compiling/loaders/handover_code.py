"""What a new uprobe's program does while the hook that it is to replace is still on.

It notes who passes. When the daemon allows it, and no other thread has passed lately, it turns the switch itself.
running/engine/handover.py is the daemon's side.
"""

from __future__ import annotations

import enum

from perfbpfd.kernel.instructions import MAP_VALUE, Atomic, Helper, Opcode, assemble

# For so many nanoseconds after a thread has passed the new program, it may not yet have reached the old one.
IN_BETWEEN = 20_000_000


class Word(enum.IntEnum):
    """The words of a handover's map. Times are monotonic nanoseconds."""

    # The old hooks' token, for as long as a hit may turn the switch. Only the daemon writes it.
    OLD_TOKEN = 0
    # The last thread that passed, and when. Then when the last one passed that was not this thread.
    LAST_THREAD = 1
    LAST_TIME = 2
    OTHERS_TIME = 3
    # The thread that has turned the switch.
    TURNED_BY = 4

    @property
    def offset(self) -> int:
        return 8 * self.value


def handover_code(words_fd: int, switch_fd: int, token: int) -> bytes:
    """What goes before the gate of a program that has this token. Once that is open, it takes four instructions."""
    op, context, words, now, switch = Opcode, 6, 7, 8, 9
    # fmt: off
    return assemble(
        (op.LOAD_64, 2, MAP_VALUE, 0, switch_fd), (0,), (op.LOAD_WORD, 3, 2),
        (op.JUMP_IF_EQUAL, 3, 0, "gate", token),
        (op.COPY, context, 1), (op.COPY, switch, 2), (op.LOAD_64, words, MAP_VALUE, 0, words_fd), (0,),
        (op.CALL, 0, 0, 0, Helper.TIME), (op.COPY, now, 0), (op.CALL, 0, 0, 0, Helper.PID_AND_TID),
        # An exchange is also a barrier: whoever turns the switch after the gate has read it sees that this hit passed.
        (op.COPY, 2, now), (op.ATOMIC, words, 2, Word.LAST_TIME.offset, Atomic.EXCHANGE),
        (op.COPY, 3, 0), (op.ATOMIC, words, 3, Word.LAST_THREAD.offset, Atomic.EXCHANGE),
        (op.JUMP_IF_SAME, 3, 0, "noted"),
        (op.STORE_WORD, words, 2, Word.OTHERS_TIME.offset),
        "noted",
        (op.LOAD_WORD, 2, words, Word.OTHERS_TIME.offset), (op.ADD, 2, 0, 0, IN_BETWEEN),
        (op.JUMP_IF_GREATER, 2, now, "done"),
        (op.LOAD_WORD, 2, words, Word.OLD_TOKEN.offset), (op.JUMP_IF_EQUAL, 2, 0, "done", 0),
        (op.STORE_WORD, words, 0, Word.TURNED_BY.offset),
        (op.COPY, 0, 2), (op.MOVE, 3, 0, 0, token), (op.ATOMIC, switch, 3, 0, Atomic.COMPARE_AND_SWAP),
        "done",
        (op.COPY, 1, context),
        "gate",
    )
    # fmt: on
