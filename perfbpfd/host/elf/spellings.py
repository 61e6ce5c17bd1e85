"""The ways in which people write the name of a C++, Rust or Go function."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from perfbpfd.base.errors import ProbeError, Reason

MANGLED = re.compile(r"_[ZR][\w$.]+", re.ASCII)
RUST = re.compile(r"_R.*|_ZN.*17h[0-9a-f]{16}E")
_ABI_TAG = re.compile(r"\[abi:\w+\]")
_INNERMOST_ARGUMENTS = re.compile(r"(?:::|(?<=\w))(?<!operator)<[^<>]*>")
# Rust's newer scheme writes `<Type>::method` for a method that belongs to no trait.
_INHERENT = re.compile(r"^<((?:(?! as ).)*)>(?=::)")
_GO_TYPE_ARGUMENTS = re.compile(r"\[.*\]")
_DEMANGLER_PATIENCE = 30


class Spelling(NamedTuple):
    """A symbol's name as people read it, and all the ways to ask for it, without spaces."""

    shown: str
    forms: frozenset[str]


def without_spaces(name: str) -> str:
    return name.replace(" ", "")


def _spelling(shown: str, *others: str) -> Spelling:
    return Spelling(shown, frozenset(map(without_spaces, (shown, *others))))


def _demangled(names: list[str], *options: str) -> list[str]:
    """binutils knows the schemes of C++ and both of Rust's. The names go through a pipe, so they are never options."""
    command = ["c++filt", "--no-verbose", "--no-strip-underscore", *options]
    try:
        done = subprocess.run(
            command, input="\n".join(names).encode(), stdout=subprocess.PIPE, timeout=_DEMANGLER_PATIENCE, check=True
        )
    except FileNotFoundError:
        message = "names of C++ and Rust need c++filt, which is missing"
        raise ProbeError(Reason.UNSUPPORTED, message, "install binutils, or write the mangled name") from None
    return done.stdout.decode(errors="replace").split("\n")


def _without_arguments(name: str) -> str:
    """A name without the arguments of its templates."""
    while (shorter := _INNERMOST_ARGUMENTS.sub("", name)) != name:
        name = shorter
    return name


def _of_mangled(whole: str, path: str) -> Spelling:
    """`path` lacks the parameters, and the type of the result that a template has in front."""
    with_tags = whole[max(whole.rfind(path), 0) :]
    shown, plain_path = _ABI_TAG.sub("", with_tags), _INHERENT.sub(r"\1", _ABI_TAG.sub("", path))
    parameters, bare_path = shown[len(_ABI_TAG.sub("", path)) :], _without_arguments(plain_path)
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
    found, mangled = {}, []
    for name in names:
        if MANGLED.fullmatch(name):
            mangled.append(name)
        elif "[" in name:
            found[name] = _spelling(_GO_TYPE_ARGUMENTS.sub("[...]", name), _GO_TYPE_ARGUMENTS.sub("", name))
    if mangled:
        for name, whole, path in zip(mangled, _demangled(mangled), _demangled(mangled, "--no-params"), strict=True):
            if whole != name:
                found[name] = _of_mangled(whole, path)
    return found
