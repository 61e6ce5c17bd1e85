"""ksym(): the kernel, module or BPF function that holds an address. Also the `stack` term."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from perfbpfd.decoders.base import Decoder, need_number
from perfbpfd.language.code import Code
from perfbpfd.language.types import UINT64, Array
from perfbpfd.language.values import Names, Printer, Shown, Topic, Value

STACK_DEPTH = 32


def _name(address: int, names: Names) -> str:
    return (names.symbol(address) or "[unknown]") if address >> 63 else "[user]"


@dataclass(frozen=True)
class Symbol(Printer):
    kind = "symbol"
    topic = Topic.SYMBOLS
    spread = 8

    def show(self, raw: int, names: Names) -> Shown:
        return _name(raw, names)


@dataclass(frozen=True)
class Stack(Printer):
    kind = "stack"
    topic = Topic.SYMBOLS

    def show(self, raw: bytes, names: Names) -> Shown:
        return [_name(address, names) for address in itertools.takewhile(bool, memoryview(raw).cast("Q"))]


def _capture(code: Code, value: Value) -> Value:
    # All user addresses print alike, so they need only one key.
    address = need_number(value, "ksym()").code
    return Value(UINT64, code.let(f"{address} & (u64)((s64){address} >> 63)"), value.fault)


def stack(code: Code) -> Value:
    def copy(destination: str, size: int) -> str:
        return code.let(f"get_stack(ctx, {destination}, {size}, 0)")

    type_ = Array(UINT64, STACK_DEPTH, "a stack")
    return Value(type_, "", printer=Stack(), copy=copy, size=type_.size)


DECODERS = [Decoder("ksym", Symbol(), _capture)]
