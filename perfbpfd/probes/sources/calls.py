"""Arguments and results in registers, in C's calling convention."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

from perfbpfd.kernel.registers import Registers
from perfbpfd.probes.decoders.ksym import stack_with_caller
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, load
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.types import REGISTER, RESULT_REGISTER, UINT64, Signature, Type, in_one_register
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import Site, Source, fixed, unreadable, word_at

# The largest struct that is passed or returned in registers.
_TWO_REGISTERS = 2 * WORD
# A signature may lie above the bits of a return address.
_ADDRESS_MASK = (1 << 48) - 1


def register(registers: Registers, name: str) -> nodes.Word:
    """The content of a register, in a context that begins with `struct pt_regs`."""
    return nodes.ContextField(registers.offsets[name], WORD)


def instruction_pointer(registers: Registers, already_run: int = 0) -> Operand:
    """The `ip` term, where the register is `already_run` bytes past the probed instruction."""
    return fixed(Value(UINT64, nodes.plus(register(registers, "ip"), -already_run)))


def return_address(registers: Registers) -> nodes.Word:
    """Where a function will return to, at its entry or at one of its return instructions."""
    if registers.return_address:
        return nodes.Load(register(registers, "sp"), WORD)
    return nodes.masked(register(registers, "x30"), _ADDRESS_MASK)


def words_of(type_: Type) -> int:
    """How many registers or words an argument of this type takes."""
    return round_up(type_.size, WORD) // WORD


def by_value(name: str, type_: Type) -> Operand:
    """The operand for an argument that does not fit one register."""
    return unreadable(f"{name} is a {type_.spelling} passed by value, which cannot be read")


def argument_at(registers: Registers, position: int, type_: Type) -> Operand:
    """The argument at a position that counts the argument registers, and then the words on the stack."""
    if position < len(registers.arguments):
        return word_at(registers.offsets[registers.arguments[position]], type_)
    on_stack = registers.return_address + WORD * (position - len(registers.arguments))
    return fixed(load(nodes.plus(register(registers, "sp"), on_stack), type_))


def _parameters(registers: Registers, signature: Signature) -> list[Operand]:
    operands: list[Operand] = []
    # On x86-64, a result that is too big for two registers takes a hidden first argument.
    has_hidden_argument = signature.result.size > _TWO_REGISTERS and registers.return_address > 0
    position = 1 if has_hidden_argument else 0
    is_position_known = True
    for name, type_ in signature.parameters:
        if not is_position_known:
            operands.append(unreadable(f"{name} follows a struct passed on the stack, so its place is not known"))
        elif in_register := in_one_register(type_):
            operands.append(argument_at(registers, position, in_register))
            position += 1
        else:
            operands.append(by_value(name, type_))
            position += words_of(type_)
            is_position_known = type_.size <= _TWO_REGISTERS and position <= len(registers.arguments)
    return operands


def kernel_entry_terms(registers: Registers) -> dict[str, Operand]:
    """The terms that need the return address, at a kernel function's entry."""
    address = return_address(registers)
    if registers.return_address:
        return {"caller": fixed(Value(UINT64, address))}
    # The kernel's addresses have all their upper bits set.
    address = nodes.Operation(nodes.Operator.OR, address, nodes.Literal(~_ADDRESS_MASK))
    return {"caller": fixed(Value(UINT64, address)), "stack": fixed(stack_with_caller(address))}


# The terms of a call that has no types, for Source.known_terms.
UNTYPED_TERMS = MappingProxyType(
    {"retval": Value(RESULT_REGISTER, nodes.Literal(0))}
    | {f"arg{position}": Value(REGISTER, nodes.Literal(0)) for position in range(Source.most_arguments)}
)


def with_call(site: Site, registers: Registers, signature: Signature | None) -> Site:
    """Fill in how to read a kernel function's arguments and result: by its signature, or else as registers."""
    stack_pointer = register(registers, "sp")
    after_return = fixed(Value(UINT64, nodes.plus(stack_pointer, -registers.return_address)))
    exits = tuple(replace(each, call_id=after_return) for each in site.exits)
    site = replace(site, call_id=fixed(Value(UINT64, stack_pointer)), exits=exits)
    result_offset = registers.offsets[registers.result]
    if signature is None:
        positional = tuple(argument_at(registers, position, REGISTER) for position in range(Source.most_arguments))
        return replace(site, positional=positional, retval=word_at(result_offset, RESULT_REGISTER), typed=False)
    operands, result = _parameters(registers, signature), in_one_register(signature.result)
    return replace(
        site,
        arguments={name: operand for (name, _), operand in zip(signature.parameters, operands, strict=True)},
        positional=tuple(operands),
        retval=word_at(result_offset, result) if result else None,
        signature=str(signature),
    )
