"""The ways in which people write the name of a C++, Rust or Go function."""

from __future__ import annotations

import ctypes
import functools
import glob
import re
from collections.abc import Iterable
from typing import NamedTuple

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.kernel.libraries import declare
from perfbpfd.kernel.syscalls import MACHINE

MANGLED = re.compile(r"_[ZR][\w$.]+", re.ASCII)
RUST = re.compile(r"_R.*|_ZN.*17h[0-9a-f]{16}E")
_ABI_TAG = re.compile(r"\[abi:\w+\]")
_INNERMOST_ARGUMENTS = re.compile(r"(?:::|(?<=\w))(?<!operator)<[^<>]*>")
# Rust's newer scheme writes `<Type>::method` for a method that belongs to no trait.
_INHERENT = re.compile(r"^<((?:(?! as ).)*)>(?=::)")
_GO_TYPE_ARGUMENTS = re.compile(r"\[.*\]")
_LIBRARY_FOLDERS = (f"/usr/lib/{MACHINE}-linux-gnu", "/usr/lib64", "/usr/lib")
# The demangler's options: show parameters, and show qualifiers such as const.
_DMGL_PARAMS, _DMGL_ANSI = 1, 2


class Spelling(NamedTuple):
    """A symbol's name as people read it, and all the ways to ask for it, without spaces."""

    shown: str
    forms: frozenset[str]


def without_spaces(name: str) -> str:
    return name.replace(" ", "")


def _spelling(shown: str, *others: str) -> Spelling:
    return Spelling(shown, frozenset(map(without_spaces, (shown, *others))))


@functools.cache
def libbfd() -> ctypes.CDLL | None:
    """The library of binutils, if that is installed. It knows the mangling of C++, and both of Rust's."""
    # Its name has the version of binutils in it.
    paths = (path for folder in _LIBRARY_FOLDERS for path in sorted(glob.glob(f"{folder}/libbfd-*.so"), reverse=True))
    if (path := next(paths, None)) is None:
        return None
    library, address = ctypes.CDLL(path), ctypes.c_void_p
    declare(library, {"bfd_demangle": (address, [address, ctypes.c_char_p, ctypes.c_int]), "free": (None, [address])})
    return library


def _demangled(name: str, options: int) -> str:
    """A name that cannot be demangled stays as it is."""
    library = libbfd()
    if library is None:
        message = "names of C++ and Rust need binutils, which is missing"
        raise ProbeError(Reason.UNSUPPORTED, message, "install binutils, or write the mangled name")
    text = library.bfd_demangle(None, name.encode(), options)
    shown = ctypes.string_at(text).decode(errors="replace") if text else name
    library.free(text)
    return shown


def without_template_arguments(name: str) -> str:
    """A name without the arguments of its templates."""
    while (shorter := _INNERMOST_ARGUMENTS.sub("", name)) != name:
        name = shorter
    return name


def _of_mangled(whole: str, path: str) -> Spelling:
    """`path` lacks the parameters, and the type of the result that a template has in front."""
    with_tags = whole[max(whole.rfind(path), 0) :]
    shown, plain_path = _ABI_TAG.sub("", with_tags), _INHERENT.sub(r"\1", _ABI_TAG.sub("", path))
    parameters, bare_path = shown[len(_ABI_TAG.sub("", path)) :], without_template_arguments(plain_path)
    shown = plain_path + parameters
    unqualified = parameters.removesuffix(" const")
    return _spelling(
        shown, whole, with_tags, path, plain_path, bare_path, bare_path + parameters, plain_path + unqualified
    )


def go_identity(name: str) -> str:
    """What a Go function has in common with the wrappers that the compiler makes for it."""
    return re.sub(r"\(\*(\w+)\)", r"\1", _GO_TYPE_ARGUMENTS.sub("", name)).removesuffix(".abi0")


def spellings(names: Iterable[str]) -> dict[str, Spelling]:
    """Those of these names that can be written in another way."""
    found = {}
    for name in names:
        if MANGLED.fullmatch(name):
            if (whole := _demangled(name, _DMGL_ANSI | _DMGL_PARAMS)) != name:
                found[name] = _of_mangled(whole, _demangled(name, _DMGL_ANSI))
        elif "[" in name:
            found[name] = _spelling(_GO_TYPE_ARGUMENTS.sub("[...]", name), _GO_TYPE_ARGUMENTS.sub("", name))
    return found
