"""The source functions of an ELF file, as binutils sees them. Nothing here comes from perfbpfd."""

import re
import subprocess
from collections import defaultdict
from typing import NamedTuple

# What compilers add to the name of a clone of a function, or of a piece of it.
_SUFFIX = re.compile(
    r"\.(abi0|argelim|argprom|cfi|cfi_jt|cold|constprop|isra|llvm|localalias|lto_priv|part|specialized|__uniq|"
    r"_omp_fn|actor|destroy|resume|cleanup)\b.*"
)
_GO_SUFFIX = re.compile(r"\.abi0$")
_NO_CALL = re.compile(r"\.(cold|part|_omp_fn|actor|destroy|resume|cleanup)\b")
_CONSTRUCTOR_OR_DESTRUCTOR = re.compile(r"_ZN.*[CD][012][EIB].*(?<!17h[0-9a-f]{16}E)")


class Symbol(NamedTuple):
    """Code that belongs to a function. `offset` is in the file."""

    # With its version, if it has one.
    name: str
    offset: int
    size: int
    # What the compiler has added to the function's name, such as `.isra.0`.
    suffix: str


class Function(NamedTuple):
    """One function of the source. A call enters one of its `bodies`, and may go on in one of its `cold_parts`."""

    file: str
    name: str
    bodies: tuple[Symbol, ...]
    cold_parts: tuple[Symbol, ...]
    # The other names of the very same code: aliases, and functions that the compiler or the linker has merged.
    other_names: tuple[str, ...] = ()

    def __str__(self):
        return f"{self.file}:{self.name}"


def _output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def _code_segments(path):
    """The address, the offset and the size of each segment of code."""
    rows = (line.split() for line in _output("readelf", "--wide", "--segments", path).splitlines())
    code = (row for row in rows if row[:1] == ["LOAD"] and "E" in "".join(row[6:-1]))
    return [(int(row[2], 16), int(row[1], 16), int(row[4], 16)) for row in code]


def _symbols_by_name(path):
    """The symbols of code, under their function's name. Indirect functions only choose code, and are left out."""
    segments = _code_segments(path)
    is_go = ".gopclntab" in _output("readelf", "--wide", "--sections", path)
    found, indirect = defaultdict(set), set()
    for line in _output("readelf", "--wide", "--syms", path).splitlines():
        row = line.split(maxsplit=7)
        if len(row) < 8 or row[3] not in ("FUNC", "IFUNC") or row[6] == "UND":
            continue
        address, whole = int(row[1], 16), row[7].partition("@")[0]
        name = (_GO_SUFFIX if is_go else _SUFFIX).sub("", whole)
        if row[3] == "IFUNC":
            indirect.add(name)
        for start, offset, size in segments:
            if start <= address < start + size:
                found[name].add(Symbol(row[7], address - start + offset, int(row[2], 0), whole[len(name) :]))
    return {name: symbols for name, symbols in found.items() if name not in indirect}


def _join_variants(by_name):
    """Puts the variants of each constructor and destructor under the name that they have in the source."""
    mangled = [name for name in by_name if _CONSTRUCTOR_OR_DESTRUCTOR.fullmatch(name)]
    variants = defaultdict(list)
    for name, demangled in zip(mangled, _output("c++filt", "-i", input="\n".join(mangled)).splitlines(), strict=True):
        variants[demangled].append(name)
    for demangled, names in variants.items():
        # A target has at most 1,000 characters. Each variant of a longer name stays a function of its own.
        if len(names) > 1 and len(demangled) < 1000:
            by_name[demangled] = set().union(*map(by_name.pop, names))


def functions_of(path):
    """Each function once. Of the names that stand for the very same code, the shortest is taken."""
    by_name = _symbols_by_name(path)
    _join_variants(by_name)
    by_code = {}
    for name in sorted(by_name, key=lambda name: (len(name), name)):
        symbols = sorted(by_name[name])
        bodies = {symbol.offset: symbol for symbol in symbols if not _NO_CALL.search(symbol.suffix)}
        cold_parts = tuple(symbol for symbol in symbols if ".cold" in symbol.suffix and ".part" not in symbol.suffix)
        if all(symbol.suffix == ".abi0" for symbol in symbols):
            # Go's assembly has no other name, unless Go code calls it.
            name += ".abi0"
        if first := by_code.get(frozenset(bodies)):
            by_code[frozenset(bodies)] = first._replace(other_names=(*first.other_names, name))
        elif bodies:
            by_code[frozenset(bodies)] = Function(path.name, name, tuple(bodies.values()), cold_parts)
    return list(by_code.values())
