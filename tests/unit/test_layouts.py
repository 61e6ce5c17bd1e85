"""The layouts of frames that are traced from instructions, against Capstone and against the compiler's own rules."""

import os
import random
import re
from collections import Counter

import pytest

from perfbpfd.base.quantities import signed
from perfbpfd.host.elf import instructions
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.layouts.layout import WITH_FRAME_POINTER
from perfbpfd.host.elf.layouts.steps import Effect, Flow
from perfbpfd.host.elf.layouts.tracing import MACHINES, BuiltinTracer, Tracer
from perfbpfd.host.elf.layouts.undescribed import UndescribedCode
from perfbpfd.host.elf.libdw import Rules
from perfbpfd.host.elf.libelf import ElfFile
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.reading.stacks import dwarf

X86 = MACHINES["x86_64"]
ON_SP = {Effect.MOVE_SP, Effect.SP_FROM_FP, Effect.CHANGE_SP}
ON_FP = {Effect.FP_FROM_SP, Effect.LOAD_FP, Effect.CHANGE_FP, Effect.CLEAR_FP}
# By machine, the text of instructions that write the stack pointer, and of those that write the frame pointer.
WRITES = {
    "x86_64": (
        r"(push|pop|leave)\b.*|(?!cmp|test|bt )\w+ [re]sp,.*",
        r"leave |(?!cmp|test|bt )\w+ [re]bp,.*|(?!push|call|jmp|i?mul|i?div)\w+ [re]bp",
    ),
    "aarch64": (r"(?!cm)\w+ sp,.*|.*\[sp.*(!|\], .*)", r"(?!c?cm|st|t?[cst]b|tst|b|prf)\w+ ([wx]29|fp),.*"),
}


def libc(machine):
    path = f"/lib/{machine}-linux-gnu/libc.so.6" if machine == MACHINE else f"/usr/{machine}-linux-gnu/lib/libc.so.6"
    return Image(os.open(path, os.O_RDONLY))


def some_instructions(image, functions):
    """Capstone's view of those of so many functions, with the bytes of each."""
    described = [each for each in image.described_code.items() if image.is_in(each[0], ".text")]
    for start, size in random.Random(1).sample(described, functions):
        code = image.read(start, size)
        for each in instructions.MACHINES[image.machine].decode(code, start):
            yield each, code[each.address - start : each.end - start]


@pytest.mark.parametrize("machine", MACHINES)
def test_instructions_are_decoded_as_capstone_does(machine):
    for each, code in some_instructions(libc(machine), 200):
        step, text = MACHINES[machine].decode(code + bytes(16), 0), f"{each.mnemonic} {each.operands}"
        effects = {effect for effect, _ in step.effects}
        assert step.size == each.size or code[0] == 0x9B, text  # Capstone takes fwait for a prefix
        assert step.distance is None or each.address + step.distance == each.target, text
        for pattern, kinds in zip(WRITES[machine], (ON_SP, ON_FP), strict=True):
            assert effects & kinds or not re.fullmatch(pattern, text), text


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("is_stripped", [False, True])
def test_at_calls_layouts_agree_with_the_rules_of_the_compiler(machine, is_stripped):
    image, numbering, outcomes = libc(machine), dwarf.NUMBERINGS[machine], Counter()
    symbols, rules = Symbols(image, None), Rules.of_eh_frame(ElfFile(os.dup(image.file.fd)))
    symbols.at_address = {} if is_stripped else symbols.at_address
    code = UndescribedCode(image, symbols, {}, reserve=lambda size: True)
    for each, _ in some_instructions(image, 60):
        if each.mnemonic in ("call", "bl", "blr") and (rule := rules.at(each.address, (numbering.frame_pointer,))[0]):
            layout = code.layout_at(each.end - 1)
            _, register, distance = rule.frame_address[0]
            base = layout and {numbering.stack_pointer: layout.sp, numbering.frame_pointer: layout.fp}.get(register)
            outcomes[base is not None] += 1
            if base is not None:
                saved = dwarf.offset_saved_at(rule.registers.get(numbering.frame_pointer, ()))
                expected = -signed(distance), saved, dwarf.offset_saved_at(rule.return_address)
                assert (base, layout.fp_at, layout.return_at) == expected, hex(each.address)
    assert outcomes[True] > 3 * outcomes[False]


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_any_bytes_give_spans_in_order(machine):
    generator = random.Random(2)
    for _ in range(150):
        code = generator.randbytes(generator.randrange(200))
        for tracer in (Tracer, BuiltinTracer):
            spans = tracer(machine, code, is_one_function=generator.random() < 0.5).trace(machine.at_entry)
            assert spans == sorted(spans, key=lambda span: span.start)
            assert all(0 <= span.start < span.end <= len(code) for span in spans)
        assert all((step := machine.decode(code, at)) is None or step.flow in Flow for at in range(len(code)))


def layouts(text, tracer=Tracer, has_symbol=True):
    """The layout at the last byte of each of these x86-64 instructions."""
    parts = [bytes.fromhex(each) for each in text.split()]
    spans = tracer(X86, b"".join(parts), has_symbol).trace(X86.at_entry if has_symbol else None)
    lasts = (len(b"".join(parts[: n + 1])) - 1 for n in range(len(parts)))
    return [next((span.layout for span in spans if span.start <= at < span.end), None) for at in lasts]


def test_a_frame_pointer_counts_only_between_its_setting_and_its_restoring():
    # push rbp; mov rbp, rsp; sub rsp, rax; leave; ret
    found = [(each.sp, each.has_frame_pointer) for each in layouts("55 4889e5 4829c4 c9 c3")]
    assert found == [(-8, False), (-16, False), (-16, True), (None, True), (-8, False)]


@pytest.mark.parametrize(
    ("text", "has_symbol"),
    [
        ("53 c3", True),  # push rbx; ret
        ("7401 53 ffd0 cc", True),  # one path pushes and the other does not
        ("ffd0 5b c3", False),  # the end of a function: call rax; pop rbx; ret
        ("31ed ffd0 cc", False),  # ebp is cleared in the middle of a function
    ],
)
def test_code_that_contradicts_itself_or_proves_nothing_has_no_layouts(text, has_symbol):
    assert not any(layouts(text, has_symbol=has_symbol))


def test_a_call_that_never_returns_does_not_lend_its_frame_to_the_next_function():
    # push rbx; call rax. Then push rbx; call rax; pop rbx; ret.
    assert [each.sp for each in layouts("53 ffd0 53 ffd0 5b c3", has_symbol=False)] == [-8, -16, -8, -16, -16, -8]


def test_a_builtin_may_move_its_return_address_before_it_makes_its_frame():
    # pop rax; push rbx; push rax; push rbp; mov rbp, rsp; call rdx
    assert layouts("58 53 50 55 4889e5 ffd2", BuiltinTracer) == [X86.at_entry, *[None] * 4, WITH_FRAME_POINTER]
