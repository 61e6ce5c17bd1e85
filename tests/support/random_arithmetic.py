"""Random expressions, each with a plain evaluator that shares no code with the product."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

EDGES = (0, 1, 2, 3, 7, 63, 64, 127, 128, 255, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63)
NUMBERS = (*EDGES, *(2**64 - number for number in (1, 2, 7, 128, 2**31)))
COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}
COMPARISONS |= {">=": operator.ge}
# How tightly each kind of expression holds together, as in C.
CONDITIONAL, OR, XOR, AND, SHIFT, SUM, PRODUCT, ATOM = range(8)
BINDS = {"|": OR, "^": XOR, "&": AND, "<<": SHIFT, ">>": SHIFT, "+": SUM, "-": SUM}


def wrapped(number, bits, is_signed):
    number %= 2**bits
    return number - 2**bits if is_signed and number >= 2 ** (bits - 1) else number


def quotient(left, right):
    """As in C, it is rounded towards 0."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "/": lambda left, right: quotient(left, right) if right else None,
    "%": lambda left, right: left - quotient(left, right) * right if right else None,
    "<<": lambda left, right: left << right if 0 <= right < 64 else None,
    ">>": lambda left, right: left >> right if 0 <= right < 64 else None,
}


@dataclass(frozen=True)
class Expression:
    """`value` gives the number for a call's arguments, or None if there is none."""

    text: str
    is_signed: bool
    value: Callable
    binds: int = ATOM

    def within(self, least):
        return self.text if self.binds >= least else f"({self.text})"


def constant(number):
    return Expression(str(number), number < 0, lambda _: number)


def cast(rng, inner):
    bits, is_signed = rng.choice((8, 16, 32, 64)), rng.random() < 0.5

    def value(arguments):
        number = inner.value(arguments)
        return None if number is None else wrapped(number, bits, is_signed)

    return Expression(f"{inner.within(ATOM)}.as({'s' if is_signed else 'u'}{bits})", is_signed, value)


def argument(rng):
    position = rng.randrange(6)
    return cast(rng, Expression(f"arg{position}", False, lambda arguments: arguments[position]))


def binary(rng, depth):
    sign = rng.choice(list(OPERATIONS))
    left, right = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if sign in ("<<", ">>") and (right.text.lstrip("-").isdigit() or rng.random() < 0.5):
        right = constant(rng.randrange(64))
    rules = {"-": True, "&": left.is_signed and right.is_signed, "<<": left.is_signed, ">>": left.is_signed}
    is_signed = rules.get(sign, left.is_signed or right.is_signed)

    def value(arguments):
        operands = left.value(arguments), right.value(arguments)
        if None in operands:
            return None
        result = OPERATIONS[sign](*(wrapped(operand, 64, is_signed) for operand in operands))
        return None if result is None else wrapped(result, 64, is_signed)

    binds = BINDS.get(sign, PRODUCT)
    return Expression(f"{left.within(binds)} {sign} {right.within(max(binds, SUM) + 1)}", is_signed, value, binds)


def comparison(rng, depth):
    """Its text, and a function that gives its verdict or None. It compares the numbers, whatever their types."""
    sign, left, right = rng.choice(list(COMPARISONS)), random_expression(rng, depth), argument(rng)
    if rng.random() < 0.3:
        right = constant(wrapped(rng.choice(NUMBERS), 64, left.is_signed))

    def verdict(arguments):
        sides = left.value(arguments), right.value(arguments)
        return None if None in sides else COMPARISONS[sign](*sides)

    return f"{left.within(OR)} {sign} {right.text}", verdict


def conditional(rng, depth):
    text, verdict = comparison(rng, depth - 1)
    first, second = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    is_signed = first.is_signed or second.is_signed

    def value(arguments):
        holds = verdict(arguments)
        number = None if holds is None else (first if holds else second).value(arguments)
        return None if number is None else wrapped(number, 64, is_signed)

    return Expression(f"{first.within(OR)} if {text} else {second.text}", is_signed, value, CONDITIONAL)


def random_expression(rng, depth):
    """One of at most 32 parts, if `depth` is at most 2."""
    if depth == 0:
        return argument(rng) if rng.random() < 0.7 else constant(wrapped(rng.choice(NUMBERS), 64, rng.random() < 0.5))
    kind = rng.choice((binary, binary, binary, binary, conditional))
    made = kind(rng, depth)
    return cast(rng, made) if rng.random() < 0.2 else made
