"""The distribution's kernels, unpacked into the cache."""

from __future__ import annotations

import lzma
import platform
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from guestlib.archive import Apt, Archive
from guestlib.host import CACHE, GuestError, cached, say, tool


@dataclass(frozen=True)
class Kernel:
    """A kernel in the cache: `image`, and its packages' files under `tree`."""

    folder: Path

    @property
    def tree(self) -> Path:
        return self.folder / "tree"

    @property
    def release(self) -> str:
        return next((self.tree / "lib/modules").iterdir()).name

    def modules(self, names: list[str]) -> Iterator[bytes]:
        """The modules and those that they need, decompressed, in loading order."""
        plan = tool(
            *("modprobe", "--dirname", self.tree, "--set-version", self.release, "--config", "/dev/null"),
            *("--show-depends", "--all", *names),
        )
        for path in map(Path, dict.fromkeys(re.findall(r"^insmod (.*\.ko\S*)", plan.decode(), re.MULTILINE))):
            if path.suffix == ".zst":
                yield tool("zstd", "--decompress", "--stdout", path)
            else:
                yield lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def _packages_behind(meta: str, apt: Apt) -> tuple[str, ...]:
    """The packages behind a meta-package that hold the image, its configuration and the modules."""
    found, unread = set(), [meta]
    while unread:
        listing = apt.cache("depends", "--important", unread.pop())
        for name in re.findall(r"Depends: (linux-(?:image|binary|modules|base)-\S+)", listing):
            if name not in found:
                found.add(name)
                unread.append(name)
    return tuple(sorted(found))


def default_kernel(archive: Archive) -> str:
    release = platform.freedesktop_os_release()
    is_ubuntu = "ubuntu" in (release["ID"], *release.get("ID_LIKE", "").split())
    return "linux-image-virtual" if is_ubuntu and archive.is_own else f"linux-image-{archive.architecture.debian}"


def list_kernels(archive: Archive) -> list[str]:
    """The default kernel, then the newer series that the release also carries."""
    version = platform.freedesktop_os_release().get("VERSION_ID", "")
    newer = rf"^linux-image-([0-9]+\.[0-9]+-{archive.architecture.debian}|virtual-hwe-{re.escape(version)})$"
    with archive.apt() as apt:
        lines = apt.cache("search", "--names-only", newer).splitlines()
        names = sorted(name for line in lines if re.match(newer, name := line.split()[0]))
        # Early in a release's life, two names can stand for one kernel.
        distinct: dict[tuple[str, ...], str] = {}
        for name in (default_kernel(archive), *names):
            distinct.setdefault(_packages_behind(name, apt), name)
    return list(distinct.values())


def _quickest_image(image: bytes, config: str) -> bytes:
    """An emulated processor takes seconds to undo xz. With PVH, QEMU can enter the ELF file inside."""
    if not {"CONFIG_PVH=y", "CONFIG_KERNEL_XZ=y"} <= set(config.splitlines()):
        return image
    # setup_sects and payload_offset, of the x86 boot protocol.
    start = (image[0x1F1] + 1) * 512 + struct.unpack_from("<I", image, 0x248)[0]
    return lzma.LZMADecompressor().decompress(image[start:])


def fetch_kernel(meta: str, archive: Archive) -> Kernel:
    """The kernel behind a meta-package."""

    def download(folder: Path) -> None:
        kernel = Kernel(folder)
        with archive.apt() as apt:
            packages = _packages_behind(meta, apt) if apt.cache("search", "--names-only", f"^{meta}$") else ()
            if not packages:
                raise GuestError(f"{meta} is not a kernel meta-package; see --list-kernels")
            say(f"downloading {', '.join(packages)} into {CACHE}")
            apt.unpack(list(packages), kernel.tree)
        tool("depmod", "--basedir", kernel.tree, kernel.release)
        image = _boot_file(kernel, "vmlinuz").read_bytes()
        (folder / "image").write_bytes(_quickest_image(image, _boot_file(kernel, "config").read_text()))

    return Kernel(cached(archive.name_for(meta), download))


def _boot_file(kernel: Kernel, name: str) -> Path:
    """A file that older packages put in /boot, and newer ones beside the modules."""
    in_boot = kernel.tree / "boot" / f"{name}-{kernel.release}"
    return in_boot if in_boot.exists() else kernel.tree / "lib/modules" / kernel.release / name
