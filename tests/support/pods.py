"""Pods as the kubelet lays them out: their cgroups' paths, and their entries in its folders of logs."""

import hashlib
import shutil
import uuid


class Pod:
    """A pod with one container."""

    def __init__(self, logs, namespace, name, container="app", driver="systemd", is_static=False):
        digest = hashlib.sha256(f"{namespace}/{name}".encode()).hexdigest()
        uid, self.names = digest[:32] if is_static else str(uuid.UUID(digest[:32])), (namespace, name, container)
        self._folder = logs / "pods" / f"{namespace}_{name}_{uid}"
        self._link = logs / "containers" / (f"{name}_{namespace}_{container}-{digest}"[:251] + ".log")
        if driver == "systemd":
            slice_ = f"kubepods-burstable-pod{uid.replace('-', '_')}.slice"
            layout = f"kubepods-burstable.slice/{slice_}/cri-containerd-%s.scope"
        else:
            layout = f"kubepods/burstable/pod{uid}/%s"
        self.cgroup, self.sandbox = layout % digest, layout % digest[::-1]

    def make_folder(self):
        self._folder.mkdir(parents=True)
        return self

    def make_link(self):
        self._link.parent.mkdir(exist_ok=True)
        self._link.symlink_to(self._folder / self.names[2] / "0.log")
        return self

    def remove(self):
        self._link.unlink()
        shutil.rmtree(self._folder)
