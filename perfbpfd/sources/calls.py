"""Arguments and results in registers, for kprobes and uprobes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from perfbpfd.kernel.registers import Registers
from perfbpfd.language.code import Code, Operand
from perfbpfd.language.types import REGISTER, RESULT_REGISTER, UINT64, Int, Pointer, Signature, Type
from perfbpfd.language.values import Value
from perfbpfd.sources.base import Site, unreadable, word_at

POSITIONAL = 6


def register(registers: Registers, name: str, type_: Type = UINT64, plus: int = 0) -> Operand:
    def read(code: Code) -> Value:
        value = code.context(registers.offsets[name], type_)
        return replace(value, code=code.let(f"{value.code} + {plus}")) if plus else value

    return read


def _on_stack(registers: Registers, position: int, type_: Type, code: Code) -> Value:
    stack = register(registers, "sp")(code)
    return code.load(f"{stack.code} + {registers.return_address + 8 * position}", type_)


def is_scalar(type_: Type) -> bool:
    return isinstance(type_, Int | Pointer) and type_.size <= 8


def by_value(name: str, type_: Type) -> Operand:
    return unreadable(f"{name} is a {type_.spelling} passed by value, which cannot be read")


def _parameters(registers: Registers, signature: Signature) -> list[Operand]:
    operands: list[Operand] = []
    # A result too big for two registers takes a hidden first argument on x86-64.
    slot: int | None = 1 if signature.result.size > 16 and registers.return_address else 0
    for name, type_ in signature.parameters:
        if slot is None:
            operands.append(unreadable(f"{name} follows a struct passed on the stack, so its place is not known"))
        elif not is_scalar(type_):
            operands.append(by_value(name, type_))
            after = slot + (type_.size + 7) // 8
            slot = after if type_.size <= 16 and after <= len(registers.arguments) else None
        else:
            spilled = slot - len(registers.arguments)
            if spilled < 0:
                operands.append(word_at(registers.offsets[registers.arguments[slot]], type_))
            else:
                operands.append(partial(_on_stack, registers, spilled, type_))
            slot += 1
    return operands


def with_call(site: Site, registers: Registers, signature: Signature | None) -> Site:
    """Fill in how to read a call's arguments and result: typed if there is a signature, else as registers."""
    frames = register(registers, "sp"), register(registers, "sp", plus=-registers.return_address)
    result = partial(word_at, registers.offsets[registers.result])
    if signature is None:
        positional = tuple(register(registers, name, REGISTER) for name in registers.arguments[:POSITIONAL])
        return replace(site, positional=positional, retval=result(RESULT_REGISTER), frames=frames, typed=False)
    operands = _parameters(registers, signature)
    return replace(
        site,
        arguments={name: operand for (name, _), operand in zip(signature.parameters, operands, strict=True)},
        positional=tuple(operands),
        retval=result(signature.result) if is_scalar(signature.result) else None,
        frames=frames,
        signature=str(signature),
    )
