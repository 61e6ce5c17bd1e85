"""The units, devices and file systems on which catalog.c, questions.c and ways.c act. For a guest only."""

import contextlib
import re
import socket
from pathlib import Path

from tests.support.daemon import sh, wait_for
from tests.support.workloads import build, run

CGROUPS = Path("/sys/fs/cgroup")
SLICE = CGROUPS / "catalog.slice"
OLD_PORT = 19438


def _modules():
    """The latest first, so each comes before those that it needs."""
    return [line.split()[0] for line in Path("/proc/modules").read_text().splitlines()]


def _remove_cgroup(path):
    wait_for(lambda: "populated 0" in (path / "cgroup.events").read_text(), f"{path} to empty")
    path.rmdir()


class Stage(contextlib.ExitStack):
    """Undoes all that it did. Stop the daemons first: their fentry probes pin modules."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def __enter__(self):
        with contextlib.ExitStack() as unless_ready:
            unless_ready.push(self)
            self.callback(self._unload_all_but, _modules())
            control = CGROUPS / "cgroup.subtree_control"
            for controller in {"cpu", "memory"} - set(control.read_text().split()):
                control.write_text(f"+{controller}")
                self.callback(control.write_text, f"-{controller}")
            SLICE.mkdir()
            self.callback(_remove_cgroup, SLICE)
            (SLICE / "cgroup.subtree_control").write_text("+cpu +memory")
            self.unit("bystander")
            self.device = sh(f"modprobe loop && losetup --find --show {self._image('raw', 1)}").strip()
            self.callback(sh, f"losetup --detach {self.device}")
            self.old_connection = self._connect()
            unless_ready.pop_all()
        return self

    def _connect(self):
        """The client's and the server's socket of a connection that is older than any daemon."""
        with socket.create_server(("::1", OLD_PORT), family=socket.AF_INET6, backlog=0) as listener:
            client = self.enter_context(socket.create_connection(("::1", OLD_PORT)))
            return client, self.enter_context(listener.accept()[0])

    @staticmethod
    def _unload_all_but(kept):
        # The kernel lets go of a module some time after its last program is closed.
        def unloaded():
            if added := [name for name in _modules() if name not in kept]:
                sh(f"rmmod {' '.join(added)} || true")
            return set(_modules()) <= set(kept)

        wait_for(unloaded, lambda: f"modules to unload:\n{sh('cat /proc/modules')}", patience=30)

    def _image(self, name, mebibytes):
        image = self._folder / f"{name}.img"
        with image.open("wb") as file:
            file.truncate(mebibytes << 20)
        self.callback(image.unlink)
        return image

    def unit(self, name):
        """The cgroup of a unit. One with no suffix is a service."""
        path = SLICE / (name if "." in name else f"{name}.service")
        if not path.exists():
            path.mkdir()
            self.callback(_remove_cgroup, path)
        return path

    def statistic(self, unit, file, name):
        """A number that the kernel keeps in a file of the unit's cgroup."""
        return int(re.search(rf"^{name} (\d+)", (self.unit(unit) / file).read_text(), re.MULTILINE)[1])

    def file_on(self, kind):
        """A path on a file system of that kind, which is mounted at the first call."""
        point = self._folder / kind
        if not point.exists():
            point.mkdir()
            image = self._image(kind, {"ext4": 16, "xfs": 300}[kind])
            sh(f"mkfs.{kind} -q {image} && mount -t {kind} -o loop {image} {point}")
            self.callback(sh, f"umount {point}")
        return point / "file"

    def act(self, unit, step, count, *path):
        """Runs a step of catalog.c as UNIT.service, and returns what it printed."""
        return run(build("catalog"), self.unit(unit), step, count, *path)

    def take_paths(self, *steps):
        """Runs steps of paths.c as profiled.service. They print numbers."""
        join = f'echo 0 > {self.unit("profiled")}/cgroup.procs && exec "$@"'
        return [int(word) for word in run("sh", "-c", join, "sh", build("paths"), *steps).split()]

    def vary(self, unit, step, count, *path):
        """The same for ways.c. It prints numbers."""
        return [int(word) for word in run(build("ways"), self.unit(unit), step, count, *path).split()]

    def ask(self, unit, step, count, *path):
        """The same for questions.c. It prints numbers."""
        return [int(word) for word in run(build("questions"), self.unit(unit), step, count, *path).split()]
