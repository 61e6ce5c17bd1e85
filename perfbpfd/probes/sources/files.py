"""What the sources that hook executables and libraries have in common."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host import locations
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.client import Binary
from perfbpfd.host.facts import Facts
from perfbpfd.host.reading import status_of
from perfbpfd.kernel import bpf
from perfbpfd.kernel.multi_links import Places, link_uprobes
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.kprobe_pmu import open_uprobe
from perfbpfd.probes.sources.base import AttachPoint, Matches, MultiLink, Source, check_site_count

# The pattern of a file in a target: an absolute path, or a short name.
FILE = r"(/[^\x00]{1,2000}|\w[\w.+-]{0,200})"


def file_point(
    copy: Copy, offset: int, retprobe: bool = False, semaphore: int = 0, is_linkable: bool = False
) -> AttachPoint:
    """The point at an offset in one copy of a binary."""

    def opener(pid: int | None = None) -> Handle:
        with copy.pinned() as path:
            return open_uprobe(path, offset, retprobe, semaphore, pid)

    def open_link(places: Places, program: Handle) -> Handle:
        with copy.pinned() as path:
            return link_uprobes(path, retprobe, places, program)

    link = (
        MultiLink("uprobe_multi", copy.identity, bpf.TRACE_UPROBE_MULTI, retprobe, open_link) if is_linkable else None
    )
    identity = f"uprobe:{copy.identity}:{offset}:{retprobe}"
    return AttachPoint(
        identity,
        bpf.PROG_KPROBE,
        opener,
        copy=copy,
        open_for_process=opener,
        offset=offset,
        multi_link=link,
        multi_place=offset,
    )


def distance_to_variable(binary: Binary, site_address: int, name: str) -> int | None:
    """How far in memory a variable lies from a site. None if the binary has no such name."""
    address = binary.variable(name)
    return None if address is None else address - site_address


def _why_never(path: str) -> str | None:
    """Why no binary can appear under a path."""
    before_colon = status_of(path.partition(":")[0])
    if ":" in path and before_colon and stat.S_ISREG(before_colon.st_mode):
        return f"{path.partition(':')[0]} is a file, so the target has a colon too many"
    try:
        return None if stat.S_ISREG(os.stat(path).st_mode) else "that is a folder or a special file"
    except OSError as error:
        return error.strerror if error.errno in (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP) else None


def _no_such_file(location: str) -> ProbeError:
    if not location.startswith("/"):
        message = f"waiting for {location}: no library or program has that name"
        return ProbeError(Reason.BINARY, message, "write a library as in libssl, or give the whole path")
    if why := _why_never(location):
        return ProbeError(Reason.ABSENT, f"{location} cannot be a binary: {why}", "correct the target")
    return ProbeError(Reason.BINARY, f"waiting for {location}: there is no such file")


class FileSource(Source):
    """A source whose targets begin with a file. It follows every copy of that."""

    is_in_user_code = True

    def split(self, target: str) -> tuple[str, str]:
        """The path, glob or short name at the start of a target, and the rest."""
        raise NotImplementedError

    def locations(self, target: str) -> tuple[str, ...]:
        return self.split(target)[:1]

    def listed(self, binary: Binary, pattern: str, most: int | None) -> dict[str, str]:
        """For `perfbpfd list`: a description of each thing that a pattern matches, by its name in a target.

        Only the first `most` names will be shown.
        """
        raise NotImplementedError

    def explain(self, function: str, error: OSError) -> ProbeError:
        if error.errno in (errno.ESTALE, errno.ENOENT):
            return ProbeError(Reason.BINARY, f"the file with {function} has just been replaced")
        return super().explain(function, error)

    def copies(self, target: str, facts: Facts) -> list[Copy]:
        """Raises ProbeError if there are none."""
        location, _ = self.split(target)
        if copies := facts.copies(location):
            return copies
        raise _no_such_file(location)

    def in_copies(self, target: str, facts: Facts, find: Callable[[Copy, Binary], Matches]) -> Matches:
        """What `find` gives for each copy of the target's file. A copy that has no sites is left out."""
        if not facts.has_pmu("uprobe"):
            raise ProbeError(Reason.NO_PMU, "this kernel has no uprobe PMU; use one with CONFIG_UPROBE_EVENTS")
        copies, found, errors = self.copies(target, facts), Matches(), []
        has_one_own = locations.is_one_path(self.split(target)[0]) or sum(copy.own for copy in copies) == 1
        for copy in copies:
            try:
                matches = find(copy, facts.binary(copy))
            except ProbeError as error:
                if error.reason is Reason.RESOURCES:
                    raise
                errors.append(error)
                found.skipped.append(f"{copy.path} ({error.message})")
                continue
            check_site_count(target, len({site.function for site in matches.sites}))
            if not (copy.own and has_one_own):
                matches.sites = [replace(site, optional=True, other_copy=copy.path) for site in matches.sites]
            found.sites += matches.sites
            found.skipped += matches.skipped
            found.absent += matches.absent
        if not (found.sites or found.absent):
            raise errors[0]
        return found
