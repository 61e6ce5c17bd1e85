"""What each arm64 instruction does to the frame."""

from __future__ import annotations

import re
from collections.abc import Iterator

from perfbpfd.host.elf.layouts.steps import Effect, Effects, Flow, Step

_SIZE, _WORD = 4, 8
# The last is the stack pointer only in addresses and in a few sums. Elsewhere it is a register that holds 0.
_FP, _LINK, _SP = 29, 30, 31
_NOP = 0xD503201F
_CLEAR_FP = (0xD280001D, 0xAA1F03FD)
# `ldp x1, x0, [sp], #16` and `blr x1`, with which a thread of musl's begins. Up to 1.2.5 it leaves x29 as it was.
_START_OF_THREAD = bytes.fromhex("e103c1a8 20003fd6")
# A mask, the bits under it, the flow, and the lowest bit and the width of the distance if there is one.
_FLOWS = (
    (0xFC000000, 0x14000000, Flow.JUMP, 0, 26),
    (0xFC000000, 0x94000000, Flow.CALL, 0, 26),
    (0xFF000000, 0x54000000, Flow.BRANCH, 5, 19),
    (0x7E000000, 0x34000000, Flow.BRANCH, 5, 19),
    (0x7E000000, 0x36000000, Flow.BRANCH, 5, 14),
    (0xFEFF0000, 0xD61F0000, Flow.JUMP, 0, 0),
    (0xFEFF0000, 0xD63F0000, Flow.CALL, 0, 0),
    (0xFFFF0000, 0xD65F0000, Flow.RETURN, 0, 0),
    (0xFFE0001F, 0xD4200000, Flow.TRAP, 0, 0),
    (0xFFE0001F, 0xD4400000, Flow.TRAP, 0, 0),
    (0xFFFF0000, 0x00000000, Flow.TRAP, 0, 0),
)
_SUMS = {(_SP, _SP): Effect.MOVE_SP, (_SP, _FP): Effect.SP_FROM_FP, (_FP, _SP): Effect.FP_FROM_SP}
_CHANGES = {_FP: Effect.CHANGE_FP, _LINK: Effect.CHANGE_LINK}
_SAVES, _LOADS = {_FP: Effect.SAVE_FP, _LINK: Effect.SAVE_LINK}, {_FP: Effect.LOAD_FP, _LINK: Effect.LOAD_LINK}
# When a load or a store adds its offset to the register of the address.
_AFTER, _BEFORE = 1, 3
_LAST_BYTE_OF_CALL = re.compile(rb"[\x94\x97]")


def _bits(word: int, lowest: int, width: int) -> int:
    return word >> lowest & (1 << width) - 1


def _signed(word: int, lowest: int, width: int) -> int:
    return _bits(word, lowest, width) - (_bits(word, lowest + width - 1, 1) << width)


def _changed(*registers: int) -> Effects:
    return tuple((_CHANGES[each], 0) for each in registers if each in _CHANGES)


def _changed_or_sp(register: int) -> Effects:
    return ((Effect.CHANGE_SP, 0),) if register == _SP else _changed(register)


def _transfer(base: int, offset: int, update: int, registers: list[int], is_load: bool, are_whole: bool) -> Effects:
    """Of a load or a store of these general registers."""
    if base == _SP and are_whole:
        first, kinds = 0 if update in (_AFTER, _BEFORE) else offset, _LOADS if is_load else _SAVES
        effects = tuple((kinds[each], first + _WORD * n) for n, each in enumerate(registers) if each in kinds)
    else:
        effects = _changed(*registers) if is_load else ()
    move = ((Effect.MOVE_SP, offset),) if base == _SP else _changed(base)
    return {_BEFORE: move + effects, _AFTER: effects + move}.get(update, effects)


def _of_memory(word: int) -> Effects:
    first, base, size, is_vector = _bits(word, 0, 5), _bits(word, 5, 5), _bits(word, 30, 2), _bits(word, 26, 1)
    if word & 0x38000000 == 0x28000000:  # a pair
        offset = _signed(word, 15, 7) * (4 << (size if is_vector else size >> 1))
        pair = [] if is_vector else [first, _bits(word, 10, 5)]
        return _transfer(base, offset, _bits(word, 23, 2), pair, bool(_bits(word, 22, 1)), are_whole=size == 2)
    operation = _bits(word, 22, 2)
    is_prefetch = size == 3 and operation == 2
    single = [] if is_vector or is_prefetch else [first]
    if word & 0x3B000000 == 0x39000000:  # with an offset that has no sign
        return _transfer(base, _bits(word, 10, 12) << size, 0, single, operation != 0, are_whole=size == 3)
    if word & 0x3B200000 == 0x38000000:  # with a short offset
        return _transfer(base, _signed(word, 12, 9), _bits(word, 10, 2), single, operation != 0, are_whole=size == 3)
    if word & 0x3B200C00 == 0x38200800:  # with an offset in a register
        return _changed(*single) if operation else ()
    if word & 0xBE800000 == 0x0C800000:  # of several vectors, which then moves the address
        return _changed_or_sp(base)
    if word & 0x3F000000 == 0x08000000:  # exclusive or ordered
        return _changed(first, _bits(word, 10, 5), _bits(word, 16, 5))
    return () if is_vector else _changed(first)


def _effects(word: int) -> Effects:
    target, source, sets_flags = _bits(word, 0, 5), _bits(word, 5, 5), _bits(word, 29, 1)
    if word in _CLEAR_FP:
        return ((Effect.CLEAR_FP, 0),)
    if word & 0x0A000000 == 0x08000000:
        return _of_memory(word)
    if word & 0xBF800000 == 0x91000000 and (target, source) in _SUMS:
        amount = _bits(word, 10, 12) << 12 * _bits(word, 22, 1)
        return ((_SUMS[target, source], -amount if _bits(word, 30, 1) else amount),)
    is_sum = word & 0x1F000000 == 0x11000000 or word & 0x1F200000 == 0x0B200000
    is_mask = word & 0x1F800000 == 0x12000000 and _bits(word, 29, 2) != 3
    is_sum_with_vector_length = word & 0xFFA0F800 == 0x04205000
    if (is_sum and not sets_flags) or is_mask or is_sum_with_vector_length:
        return _changed_or_sp(target)
    is_on_integers = word & 0x1C000000 == 0x10000000 or word & 0x0E000000 == 0x0A000000
    is_from_float = word & 0x5F20FC00 == 0x1E200000 and _bits(word, 16, 3) not in (2, 3, 7)
    is_from_vector, is_from_system = word & 0xBFE0EC00 == 0x0E002C00, word & 0xFFF00000 == 0xD5300000
    return _changed(target) if is_on_integers or is_from_float or is_from_vector or is_from_system else ()


def decode(code: bytes, at: int) -> Step | None:
    """The instruction at a position, or None if the code ends there."""
    if at + _SIZE > len(code):
        return None
    word = int.from_bytes(code[at : at + _SIZE], "little")
    if code.startswith(_START_OF_THREAD, at):
        return Step(_SIZE, effects=((Effect.CLEAR_FP, 0),))
    for mask, bits, flow, lowest, width in _FLOWS:
        if word & mask == bits:
            distance = _SIZE * _signed(word, lowest, width) if width else None
            return Step(_SIZE, flow, distance, _changed(_LINK) if flow is Flow.CALL else ())
    return Step(_SIZE, Flow.PADDING) if word == _NOP else Step(_SIZE, effects=_effects(word))


def references(code: bytes) -> Iterator[int]:
    """The positions that calls lead to."""
    for found in _LAST_BYTE_OF_CALL.finditer(code):
        if found.end() % _SIZE == 0:
            at = found.end() - _SIZE
            yield at + _SIZE * _signed(int.from_bytes(code[at : found.end()], "little"), 0, 26)
