"""The block devices and file systems of the loads. All of them live in the guest's memory."""

import contextlib
import os
from pathlib import Path

from tests.support.daemon import sh

MODULES = "loop dm_mod dm_delay raid0 zram ext4 xfs"
SECTOR = 512
# Long enough that what a program does around a call is a small part of it, even when emulated.
DELAY_MS = 60


def block(name):
    """A device's folder in sysfs."""
    return Path("/sys/block", name)


class Disks(contextlib.ExitStack):
    """Each method that makes a device returns its name, such as `loop0`. All are removed when the context ends."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._made = 0
        self._tables = {}

    def _new_name(self):
        self._made += 1
        return f"load{os.getpid()}-{self._folder.name}-{self._made}"

    def loop(self, mebibytes=64):
        """A device with requests, a scheduler that merges them, and a write cache to flush."""
        image = self._folder / self._new_name()
        with image.open("wb") as file:
            file.truncate(mebibytes << 20)
        self.callback(image.unlink)
        return self.loop_on(image)

    def loop_on(self, path):
        """The same, on top of a file or another device."""
        device = Path(sh(f"losetup --find --show {path}").strip())
        self.callback(sh, f"losetup --detach {device}")
        (block(device.name) / "queue/scheduler").write_text("mq-deadline")
        return device.name

    def mapped(self, mebibytes=64):
        """A device of device-mapper's, which has no requests. It can be `slowed`."""
        name, table = self._new_name(), f"0 {(mebibytes << 20) // SECTOR} delay /dev/{self.loop(mebibytes)} 0"
        minor = sh(
            f"dmsetup create --noudevsync {name} --table '{table} 0' && dmsetup info -Co minor --noheadings {name}"
        )
        self.callback(sh, f"dmsetup remove --noudevsync --retry {name}")
        self._tables[f"dm-{int(minor)}"] = name, table
        return f"dm-{int(minor)}"

    def slow_down(self, device, milliseconds=DELAY_MS):
        """From now on, each I/O of a mapped device takes that much longer."""
        name, table = self._tables[device]
        sh(f"dmsetup reload {name} --table '{table} {milliseconds}' && dmsetup resume --noudevsync {name}")

    def raid(self, member):
        """An array of md's with one member."""
        settings = block("md0") / "md"
        if not settings.exists():
            Path("/sys/module/md_mod/parameters/new_array").write_text("md0")
        for name, value in (
            ("metadata_version", "none"),
            ("level", "raid0"),
            ("raid_disks", 1),
            ("chunk_size", 65536),
            ("new_dev", (block(member) / "dev").read_text()),
            (f"dev-{member}/slot", 0),
            (f"dev-{member}/size", 32768),
            ("array_state", "active"),
        ):
            (settings / name).write_text(str(value))
        self.callback((settings / "array_state").write_text, "clear")
        return "md0"

    def zram(self):
        (block("zram0") / "disksize").write_text("64M")
        self.callback((block("zram0") / "reset").write_text, "1")
        return "zram0"

    def file_system(self, kind):
        """A mapped device, and the folder on which a new ext4 or xfs on it is mounted."""
        device, point = self.mapped({"ext4": 128, "xfs": 300}[kind]), self._folder / self._new_name()
        options = {"ext4": "-b 4096 -E nodiscard,lazy_itable_init=0,lazy_journal_init=1 -N 2048", "xfs": "-K"}[kind]
        point.mkdir()
        sh(f"mkfs.{kind} -q {options} /dev/{device} && mount -t {kind} -o noatime /dev/{device} {point}")
        self.callback(sh, f"umount {point}")
        return device, point
