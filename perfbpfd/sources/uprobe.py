"""`uprobe` and `uretprobe`: a function of an executable or a library."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import Binary, ElfFunction
from perfbpfd.host.facts import Facts
from perfbpfd.host.kallsyms import is_glob
from perfbpfd.kernel import bpf
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.kprobe_pmu import open_uprobe
from perfbpfd.sources.base import AttachPoint, Matches, Site, Source, check_site_count
from perfbpfd.sources.calls import UNTYPED_TERMS, instruction_pointer, with_call

# The pattern of a path in a target.
PATH = r"/[^\x00]{1,2000}"
_PIECE = re.compile(r"\.(cold|part)\b")
_CLONE = re.compile(r"\.(isra|constprop)\b")


def file_point(copy: Copy, offset: int, retprobe: bool = False, semaphore: int = 0) -> AttachPoint:
    """The point at an offset in one copy of a binary."""

    def opener() -> Handle:
        with copy.pinned() as path:
            return open_uprobe(path, offset, retprobe, semaphore)

    return AttachPoint(f"uprobe:{copy.identity}:{offset}:{retprobe}", bpf.PROG_KPROBE, opener)


def distance_to_variable(binary: Binary, offset: int, name: str) -> int | None:
    """How far in memory a variable lies from the code at an offset in the file. None if the binary has no such name."""
    try:
        address = binary.variable(name)
    except ValueError as error:
        raise ProbeError(Reason.UNSUPPORTED, f"global({name}) cannot be read: {error}") from None
    return None if address is None else address - binary.address_at(offset)


def _whole(functions: list[ElfFunction]) -> list[ElfFunction]:
    """Leave out the pieces of a function, and the clones that it may call: either would count a call twice."""
    names = {function.name for function in functions}

    def is_whole(name: str) -> bool:
        if _PIECE.search(name):
            return False
        clone = _CLONE.search(name)
        return clone is None or name[: clone.start()] not in names

    return [function for function in functions if is_whole(function.name)]


class FileSource(Source):
    """A source whose targets begin with a path. It follows every file that goes by that path."""

    # How many of a target's colons come after the path.
    colons = 1
    is_in_user_code = True

    def path(self, target: str) -> str:
        """The path at the start of a target."""
        return target.rsplit(":", self.colons)[0]

    def explain(self, function: str, error: OSError) -> ProbeError:
        if error.errno in (errno.ESTALE, errno.ENOENT):
            return ProbeError(Reason.BINARY, f"the file with {function} has just been replaced")
        return super().explain(function, error)

    def in_copies(self, target: str, facts: Facts, find: Callable[[Copy, Binary], list[Site]]) -> Matches:
        """The sites that `find` gives for each copy of the target's file. A copy that has none is left out."""
        if not facts.has_pmu("uprobe"):
            raise ProbeError(Reason.NO_PMU, "this kernel has no uprobe PMU; use one with CONFIG_UPROBE_EVENTS")
        path = self.path(target)
        found, errors = Matches(), []
        for copy in facts.copies(path):
            try:
                sites = find(copy, facts.binary(copy))
            except ProbeError as error:
                errors.append(error)
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                errors.append(
                    ProbeError(Reason.UNREADABLE, f"cannot read {copy.path}: {cause}", "name the executable itself")
                )
            else:
                if not copy.own:
                    sites = [replace(site, optional=True, other_copy=copy.path) for site in sites]
                found.sites += sites
                continue
            found.skipped.append(f"{copy.path} ({errors[-1].message})")
        if not found.sites:
            raise errors[0] if errors else ProbeError(Reason.BINARY, f"waiting for {path}: there is no such file")
        check_site_count(target, len(found.sites))
        return found


class Uprobe(FileSource):
    name = "uprobe"
    help = "The entry of a function in an executable or a library"
    form = "/absolute/path:function"
    pattern = PATH + r":[^:\s]{1,1000}"
    terms = frozenset({"argN", "ip", "retval"})
    known_terms = UNTYPED_TERMS

    def find(self, target: str, facts: Facts, at_return: bool) -> Matches:
        path, pattern = target.rsplit(":", 1)
        registers = CONVENTIONS[facts.machine]

        def find(copy: Copy, binary: Binary) -> list[Site]:
            if at_return and binary.is_go:
                raise ProbeError(
                    Reason.UNSAFE,
                    f"{path} is a Go program, and a return probe would crash it when Go moves a stack",
                    "count entries with uprobe, without retval or latency",
                )
            matches = _whole(binary.functions(pattern))
            functions = [function for function in matches if not function.indirect]
            if matches and not functions:
                raise ProbeError(
                    Reason.UNTRACEABLE,
                    f"{pattern} is an indirect function: its symbol only chooses the code that runs",
                    "probe the implementation that this CPU uses",
                )
            if not functions:
                hint = suggest(pattern, (function.name for function in binary.functions(pattern[:2] + "*")))
                raise ProbeError(Reason.ABSENT, f"no function {pattern} in {path}", hint or "the file may be stripped")
            warnings: tuple[str, ...] = ()
            if binary.is_go:
                warnings = (f"{path} is a Go program, whose arguments are not where arg0 to arg5 look",)
            sites = (
                Site(
                    function.name,
                    file_point(copy, function.offset),
                    file_point(copy, function.offset, retprobe=True),
                    terms={"ip": instruction_pointer(registers)},
                    signature="user functions have no types",
                    optional=is_glob(pattern),
                    distance_to=partial(distance_to_variable, binary, function.offset),
                    warnings=warnings,
                )
                for function in functions
            )
            return [with_call(site, registers, None) for site in sites]

        return self.in_copies(target, facts, find)


class Uretprobe(Uprobe):
    name = "uretprobe"
    help = "The return of a function in an executable or a library"
    returns = True


SOURCES = [Uprobe(), Uretprobe()]
