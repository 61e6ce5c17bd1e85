"""Code that its program reads as data, or must run without a pause, and where a breakpoint would therefore do harm."""

from __future__ import annotations

from collections.abc import Iterator

from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import Symbols

_HASHED = "the program hashes this code as it starts, and would abort"
# The symbols at the two ends of each module that checks itself for FIPS 140: BoringSSL and AWS-LC, and wolfCrypt.
_HASHED_BETWEEN = (
    ("BORINGSSL_bcm_text_start", "BORINGSSL_bcm_text_end"),
    ("wolfCrypt_FIPS_first", "wolfCrypt_FIPS_last"),
)
# Go's has a section that stripping keeps. After a magic text, a hash and its own address comes the range of the code.
_GO_FIPS_SECTION, _GO_FIPS_CODE = ".go.fipsinfo", 56
_V8_BUILTINS = "Builtins_"
# A struct rseq_cs has the start of its sequence and then the length, each in a word.
_RSEQ_SECTION, _RSEQ_SIZE, _RSEQ_START, _RSEQ_LENGTH = "__rseq_cs", 32, 8, 16
_SIGNAL_RETURNS = ("__restore_rt", "runtime.sigreturn__sigaction")
# Node, and other programs that use Intel's code for large pages, have the part that does the copying in this section.
_COPIES_TO_LARGE_PAGES = "lpstub"


def copies_its_code(image: Image) -> bool:
    """Whether the program may move its code to large pages as it starts. A breakpoint in the copy would kill it."""
    return _COPIES_TO_LARGE_PAGES in image.sections


def hazards(image: Image, symbols: Symbols) -> Iterator[tuple[range, str]]:
    """The addresses that must never get a breakpoint, each with the reason."""
    by_name = symbols.by_name
    for first, last in _HASHED_BETWEEN:
        if first in by_name and last in by_name:
            yield range(by_name[first][0].address, by_name[last][0].address), _HASHED
    if _GO_FIPS_SECTION in image.sections:
        at = image.span(_GO_FIPS_SECTION).start + _GO_FIPS_CODE
        yield range(image.pointer_at(at), image.pointer_at(at + 8)), _HASHED
    if builtins := [each for each in symbols.functions if each.name.startswith(_V8_BUILTINS)]:
        end = max(each.address + max(each.size, 1) for each in builtins)
        yield range(min(each.address for each in builtins), end), "V8 copies its builtins, and would die of the copy"
    for at in image.span(_RSEQ_SECTION)[::_RSEQ_SIZE] if _RSEQ_SECTION in image.sections else ():
        start = image.pointer_at(at + _RSEQ_START)
        yield range(start, start + image.pointer_at(at + _RSEQ_LENGTH)), "this sequence would restart for ever"
    for symbol in (symbol for name in _SIGNAL_RETURNS for symbol in by_name.get(name, ())):
        yield range(symbol.address, symbol.address + 1), "unwinders know a signal's frame by these bytes"
