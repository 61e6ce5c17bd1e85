"""What a source is, and the sites that it finds."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from perfbpfd.base import shapes
from perfbpfd.base.errors import PRIVILEGE_REMEDY, ProbeError, Problem, Reason
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.language.code import Code, Operand
from perfbpfd.language.types import Type
from perfbpfd.language.values import Value

NAME = r"[A-Za-z0-9_*?\[\]!-]{1,200}"
MAX_SITES = 512


@dataclass(frozen=True)
class AttachPoint:
    """One place for one program: a perf event to open, or else a link to a raw tracepoint or a function.

    Points of equal `identity` are the same place, so it changes when a module or a binary does.
    """

    identity: str
    program_type: int
    open_event: Callable[[], Handle] | None = None
    raw_tracepoint: str | None = None
    attach_type: int = 0
    btf_id: int = 0
    module: str = ""
    # A sampling event must be enabled, and dies when its CPU goes offline.
    sampled_cpu: int | None = None
    # The kernel runs no two such programs at once on a CPU.
    exclusive: bool = False
    # The kernel counts the hits for which it skipped the program.
    counts_misses: bool = False
    # What the program returns. On a shared event 0 would hide the hit from other perf users.
    verdict: int = 0


@dataclass(frozen=True)
class Site:
    """A place to probe, and how to read what it offers."""

    function: str
    entry: AttachPoint
    exit: AttachPoint | None = None
    arguments: Mapping[str, Operand] = field(default_factory=dict)
    positional: tuple[Operand, ...] = ()
    terms: Mapping[str, Operand] = field(default_factory=dict)
    retval: Operand | None = None
    # A number that is the same at the entry and the return of one call, and differs in nested calls.
    frames: tuple[Operand, Operand] | None = None
    # The prototype or the fields; for a site without named arguments, why it has none.
    signature: str = ""
    module: str = ""
    # A glob found it, or it is another namespace's copy: if it will not attach, the probe goes on.
    optional: bool = False
    typed: bool = True
    loses_returns: bool = False
    # Strings that could not be read at entry may be read at return.
    keeps_memory: bool = True
    # The arguments can still be read at the return.
    keeps_arguments: bool = False
    warnings: tuple[str, ...] = ()


@dataclass
class Found:
    sites: list[Site] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class Source:
    name: str
    help: str
    # How a target is written: for errors, and as a pattern.
    form: str
    pattern: str
    # Beyond the terms of every hook. `args` stands for args.NAME and `argN` for arg0 to arg5.
    terms: frozenset[str] = frozenset()
    # It records at return even if nothing asks for `retval`.
    returns = False
    # It has a site on each CPU, so it must be planned again when CPUs come and go.
    follows_cpus = False

    def target(self) -> shapes.Shape:
        return shapes.pattern(self.form, self.pattern)

    def check(self, target: str, at_return: bool) -> None:
        """Raise a Problem for what no kernel would allow."""

    def find(self, target: str, facts: Facts, at_return: bool) -> Found:
        """The sites of one target, or a ProbeError."""
        raise NotImplementedError

    def explain(self, function: str, error: OSError) -> ProbeError:
        """What an errno from attaching means."""
        message = f"cannot attach to {function}: {describe(error)}"
        if error.errno in (errno.EPERM, errno.EACCES):
            return ProbeError(Reason.PERMISSION, message, PRIVILEGE_REMEDY, "`perfbpfd doctor` tells what is lacking")
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.E2BIG):
            return ProbeError(Reason.RESOURCES, message, "probe fewer sites, or raise the limit (LimitNOFILE=)")
        return ProbeError(Reason.ATTACH, message, "the kernel's log (dmesg) may say more")


def word_at(offset: int, type_: Type) -> Operand:
    """An operand for one 64-bit word of the program's context."""
    return partial(_word_at, offset, type_)


def _word_at(offset: int, type_: Type, code: Code) -> Value:
    return code.context(offset, type_)


def unreadable(why: str) -> Operand:
    def refuse(code: Code) -> Value:
        raise ProbeError(Reason.MISMATCH, why)

    return refuse


def cap(target: str, count: int) -> None:
    if count > MAX_SITES:
        raise ProbeError(Reason.LIMIT, f"{target} matches {count} sites; the limit is {MAX_SITES}", "narrow the glob")


def absent(facts: Facts, name: str, message: str, *hints: str, module: str = "") -> ProbeError:
    """A name that an installed module seems to own is waited for; any other is a failure."""
    stems = (name[:n] for n in range(len(name), 0, -1) if name[n : n + 1] in ("_", ""))
    likely = module or next((stem for stem in stems if stem in facts.installed_modules), "")
    if likely and not facts.has_module(likely):
        return ProbeError(Reason.MODULE, f"waiting for module {likely}: {message}", f"load it with: modprobe {likely}")
    return ProbeError(Reason.ABSENT, message, *hints)


def in_module(point: AttachPoint, facts: Facts, module: str) -> AttachPoint:
    """A probe dies with its module and stays dead, so each load of the module is another place."""
    if not module:
        return point
    return replace(point, identity=f"{point.identity}@{facts.module_instance(module)}", module=module)


def no_return(target: str) -> Problem:
    return Problem(f"{target} is inside a function, so it has no return", "probe the function's entry instead")
