"""containerd and a kubelet without a cluster, in the guest. Its pods are files."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

from tests.kubernetes.api_server import program, running
from tests.kubernetes.prepare import WORKLOAD_IMAGE
from tests.support.daemon import PATIENCE, sh, wait_for

_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{sandbox}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
  SystemdCgroup = {by_systemd}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enableServer": False,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "resolvConf": "",
    "evictionHard": {"memory.available": "1Mi"},
}
# The kubelet adds this to the name of a pod that is a file.
NODE_NAME = "node"


def prepare_machine():
    """An overlay cannot lie on the guest's own."""
    for folder in ("/var/lib/containerd", "/var/lib/kubelet"):
        sh(f"mkdir -p {folder} && mount -t tmpfs tmpfs {folder}")
    sh("mount --make-rshared /")


def ctr(*arguments):
    command = ["ctr", "--namespace=k8s.io", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)


class Node:
    def __init__(self, folder, cgroup_driver):
        self._folder, self._driver = folder, cgroup_driver
        self._manifests, self._log = folder / "manifests", folder / "log"
        self._manifests.mkdir()

    def recent_logs(self):
        files = [self._log, *Path("/var/log/pods").glob("*/*/*.log")]
        return "\n".join(f"{path}:\n{path.read_text()[-5000:]}" for path in files)

    def wait_for(self, what, condition):
        """Says what it waits for, since a step can take minutes here."""
        print(f"\n{time.strftime('%T')} waiting for {what}", end="", flush=True)
        return wait_for(condition, lambda: f"{what}\n{self.recent_logs()}", 2 * PATIENCE)

    @contextlib.contextmanager
    def running(self, images):
        """`images` has the archive for each name. Its pods are gone when this ends."""
        containerd, kubelet = self._folder / "containerd.toml", self._folder / "kubelet.json"
        by_systemd = json.dumps(self._driver == "systemd")
        containerd.write_text(_CONTAINERD.format(sandbox=WORKLOAD_IMAGE, by_systemd=by_systemd))
        kubelet.write_text(json.dumps(_KUBELET | {"cgroupDriver": self._driver, "staticPodPath": str(self._manifests)}))
        with running(self._log, "containerd", "--config", containerd, "--log-level=warn"):
            self.wait_for("containerd", lambda: ctr("version").returncode == 0)
            for name, archive in images.items():
                if name not in ctr("images", "list", "--quiet").stdout.split():
                    imported = ctr("images", "import", archive)
                    assert imported.returncode == 0, imported.stderr
            options = ["--config", kubelet, "--node-ip=127.0.0.1", f"--hostname-override={NODE_NAME}"]
            with running(self._log, program("kubelet"), *options):
                yield self
                for manifest in self._manifests.iterdir():
                    manifest.unlink()
                self.wait_for("all pods to end", lambda: not ctr("tasks", "list", "--quiet").stdout)

    def add_pod(self, namespace, name, spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}, "spec": spec}
        (self._folder / "new").write_text(json.dumps(pod))
        (self._folder / "new").rename(self._manifests / name)

    def remove_pod(self, name):
        (self._manifests / name).unlink()

    @staticmethod
    def container_links(name):
        return list(Path("/var/log/containers").glob(f"{name}-{NODE_NAME}_*"))

    def output(self, name):
        """What a pod's containers have printed, in the runtime's format."""
        return "".join(link.read_text() for link in self.container_links(name) if link.exists())

    def execute(self, name, *command):
        """As kubectl exec does."""
        [link] = self.container_links(name)
        return ctr("tasks", "exec", "--exec-id=test", link.stem.rpartition("-")[2], *command)
