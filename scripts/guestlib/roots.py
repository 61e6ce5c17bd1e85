"""Trees of unpacked packages: the files of a guest of another architecture, and the programs of another suite."""

from __future__ import annotations

import hashlib
import re
import shlex
from pathlib import Path

from guestlib.architectures import Architecture, native
from guestlib.archive import Archive
from guestlib.host import CACHE, SCRIPTS, cached, say, tool

# What the tests use in a guest, beside perfbpfd's own dependencies.
_TOOLS = (
    "base-files",
    "bash",
    "binutils",
    "coreutils",
    "dash",
    "e2fsprogs",
    "grep",
    "kmod",
    "libc-bin",
    "mount",
    "xfsprogs",
)
# The files that installing those would have written.
_WRITTEN = {"etc/passwd": "root:x:0:0::/root:/bin/sh\n", "etc/group": "root:x:0:\n"}


def libraries() -> list[str]:
    """The libraries that perfbpfd's .deb depends on."""
    control = (SCRIPTS.parent / "packaging/debian/control").read_text()
    return re.findall(r"^ (python3-[\w-]+|lib[\w-]+)", control, re.MULTILINE)


def _unpack_whole(archive: Archive, packages: list[str], tree: Path) -> None:
    say(f"downloading {', '.join(packages)} and what they need into {CACHE}")
    with archive.apt() as apt:
        apt.unpack(apt.with_dependencies(packages), tree)


def fetch_busybox(architecture: Architecture) -> Path:
    """A busybox that needs no library."""
    archive = Archive((), architecture)

    def download(folder: Path) -> None:
        with archive.apt() as apt:
            apt.unpack(["busybox-static"], folder / "tree")

    return cached(archive.name_for("busybox"), download) / "tree/bin/busybox"


def fetch_root(architecture: Architecture) -> Path:
    """A root folder of this machine's release for another architecture, in which perfbpfd can run."""
    archive, packages = Archive((), architecture), [*_TOOLS, *libraries()]

    def download(folder: Path) -> None:
        tree = folder / "tree"
        _unpack_whole(archive, packages, tree)
        for name, text in _WRITTEN.items():
            (tree / name).write_text(text)
        # Installing would also have compiled Python's modules, which is slow in a guest. Bytecode suits any machine.
        tool("/usr/bin/python3", "-m", "compileall", "-qq", "-s", tree, "-p", "/", *tree.glob("usr/lib/python3*"))

    contents = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:8]
    return cached(archive.name_for(f"root-{contents}"), download) / "tree"


def on_own_libraries(tree: Path, program: str) -> list[str | Path]:
    """The command that runs a program of a tree of this machine's architecture, on that tree's own libraries."""
    folder = tree / f"usr/lib/{native().machine}-linux-gnu"
    return [next(folder.glob("ld-linux*")), "--library-path", folder, tree / program]


def _write_launcher(launcher: Path, folder: Path, program: str) -> None:
    """Write a script that runs a program of the tree in `folder`, once that has moved to its place in the cache."""
    words = on_own_libraries(folder / "tree", program)
    command = [str(word).replace(str(folder), str(CACHE / folder.name)) for word in words]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o755)


def fetch_bcc(suites: tuple[str, ...]) -> Path:
    """A program that stands for the Python of these suites, which has their bcc. It runs on their own libc."""
    archive = Archive(suites, native())

    def download(folder: Path) -> None:
        _unpack_whole(archive, ["python3-bpfcc"], folder / "tree")
        _write_launcher(folder / "python", folder, "usr/bin/python3")

    return cached(archive.name_for("bcc"), download) / "python"


def fetch_prometheus(suites: tuple[str, ...]) -> Path:
    """The folder with the Prometheus of these suites."""
    archive = Archive(suites, native())

    def download(folder: Path) -> None:
        with archive.apt() as apt:
            apt.unpack(["prometheus"], folder / "tree")

    return cached(archive.name_for("prometheus"), download) / "tree/usr/bin"


def fetch_bpftrace(suites: tuple[str, ...]) -> Path:
    """A folder with the bpftrace of these suites, which runs on their own libraries."""
    archive = Archive(suites, native())

    def download(folder: Path) -> None:
        _unpack_whole(archive, ["bpftrace"], folder / "tree")
        (folder / "bin").mkdir()
        _write_launcher(folder / "bin/bpftrace", folder, "usr/bin/bpftrace")

    return cached(archive.name_for("bpftrace"), download) / "bin"
