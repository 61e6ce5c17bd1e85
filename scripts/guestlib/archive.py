"""Packages of this machine's distribution, or of any suite and architecture of Debian's archive.

They are unpacked, never installed, so this needs no privilege and leaves the machine's own apt as it is.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from guestlib.architectures import Architecture
from guestlib.host import GuestError, install, tool

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_MERGED_FOLDERS = ("bin", "sbin", "lib", "lib64")


def _mirror(suite: str) -> str:
    """The address of Debian's archive: DEBIAN_MIRROR, or else the one that this machine's apt uses."""
    is_security = suite.endswith("-security")
    if chosen := os.environ.get("DEBIAN_MIRROR"):
        return chosen.rstrip("/") + ("-security" if is_security else "")
    label = "Debian-Security" if is_security else "Debian"
    known = tool("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}").decode().split()
    if not known:
        raise GuestError(f"apt knows no source for {suite} here; set DEBIAN_MIRROR to the URL of a mirror of Debian")
    return known[0]


@dataclass(frozen=True)
class Apt:
    """apt's commands, with the options that point them at one archive."""

    options: tuple[str, ...] = ()

    def cache(self, *arguments: str) -> str:
        return tool("apt-cache", *self.options, *arguments).decode()

    def unpack(self, packages: list[str], tree: Path) -> None:
        """Unpack these packages into one tree, with a merged /usr."""
        for name in _MERGED_FOLDERS:
            (tree / "usr" / name).mkdir(parents=True)
            (tree / name).symlink_to(f"usr/{name}")
        with tempfile.TemporaryDirectory(dir=tree.parent) as downloads:
            tool("apt-get", *self.options, "download", *packages, cwd=Path(downloads))
            for package in Path(downloads).glob("*.deb"):
                # Older packages put their files on either side of the merge, so the links must be followed.
                unpack = 'dpkg-deb --fsys-tarfile "$1" | tar --extract --keep-directory-symlink --directory "$2"'
                tool("bash", "-o", "pipefail", "-c", unpack, "unpack", package, tree)

    def with_dependencies(self, packages: list[str]) -> list[str]:
        """All that apt would install for these packages."""
        plan = tool("apt-get", *self.options, "install", "--simulate", "--no-install-recommends", *packages)
        return re.findall(r"^Inst (\S+)", plan.decode(), re.MULTILINE)


@dataclass(frozen=True)
class Archive:
    """Where packages come from. With no suites, that is this machine's release."""

    suites: tuple[str, ...]
    architecture: Architecture

    @property
    def is_own(self) -> bool:
        """Whether this machine's apt serves it as it is."""
        return not self.suites and self.architecture.is_native

    def name_for(self, what: str) -> str:
        """The name in the cache of something that was taken from here."""
        return what if self.is_own else "_".join((what, *self.suites, self.architecture.debian))

    @contextlib.contextmanager
    def apt(self) -> Iterator[Apt]:
        """An apt with current lists. Unless it is this machine's own, it takes no package to be installed."""
        if not tool("apt-get", "indextargets"):  # A fresh machine may have no package lists yet.
            install("index")
        if self.is_own:
            yield Apt()
            return
        install("keyring")
        with tempfile.TemporaryDirectory(prefix="perfbpfd-apt-") as state:
            apt = Apt(("--config-file", str(self._configure(Path(state)))))
            tool("apt-get", *apt.options, "update", "--error-on=any")
            yield apt

    def _configure(self, state: Path) -> Path:
        """Write the files of a private apt, and return its configuration file."""
        release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        suites = self.suites or (release, f"{release}-security")
        sources = (f"deb [signed-by={_KEYRING}] {_mirror(suite)} {suite} main\n" for suite in suites)
        (state / "sources.list").write_text("".join(sources))
        (state / "status").touch()
        for folder in ("lists/partial", "cache/archives/partial", "nothing"):
            (state / folder).mkdir(parents=True)
        settings = {
            "APT::Architecture": self.architecture.debian,
            "APT::Architectures::": self.architecture.debian,
            "Dir::Cache": state / "cache",
            "Dir::Cache::pkgcache": "packages.bin",
            "Dir::Etc::preferencesparts": state / "nothing",
            "Dir::Etc::sourcelist": state / "sources.list",
            "Dir::Etc::sourceparts": state / "nothing",
            "Dir::State::lists": state / "lists",
            "Dir::State::status": state / "status",
        }
        # The machine's hooks are for its own lists.
        cleared = ("APT::Architectures", "APT::Update::Post-Invoke", "APT::Update::Post-Invoke-Success")
        lines = [*(f"#clear {name};" for name in cleared), *(f'{name} "{value}";' for name, value in settings.items())]
        (state / "apt.conf").write_text("\n".join(lines) + "\n")
        return state / "apt.conf"


def parse_suites(text: str) -> tuple[str, ...]:
    """The suites in an argument such as `bullseye+bullseye-security`."""
    if not re.fullmatch(r"[a-z-]+(\+[a-z-]+)*", text):
        raise ValueError(text)
    return tuple(text.split("+"))
