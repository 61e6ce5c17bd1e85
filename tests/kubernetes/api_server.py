"""Kubernetes's programs, and an API server on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import PATIENCE, ROOT, sh, wait_for

WORK = ROOT / "build" / "kubernetes"
MANIFESTS = ROOT / "packaging" / "kubernetes"
_PACKAGES = "kubernetes-node=1.34 kubernetes-server=1.34 kubernetes-client=1.34 etcd"


def program(name):
    """Debian has no kubelet, so these come from conda-forge."""
    path = WORK / "programs" / "bin" / name
    if not path.exists():
        assert shutil.which("micromamba"), "install micromamba, which fetches Kubernetes from conda-forge"
        sh(f"micromamba create --yes --prefix {WORK}/programs --channel conda-forge {_PACKAGES}")
    return path


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(log, *command):
    with open(log, "a") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()


class Kubectl:
    def __init__(self, folder, port):
        self._command = [program("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=tester"]
        self._command += ["--kubeconfig=/dev/null", "--insecure-skip-tls-verify", f"--cache-dir={folder}/cache"]

    def attempt(self, *arguments, manifest=None):
        command, text = [*self._command, *arguments], manifest and json.dumps(manifest)
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE)

    def __call__(self, *arguments, manifest=None):
        """Fails at an error, and at a warning too."""
        done = self.attempt(*arguments, manifest=manifest)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def get(self, kind):
        return json.loads(self("get", kind, "perfbpfd", "--namespace=perfbpfd", "--output=json"))


@contextlib.contextmanager
def api_server():
    """Yields its kubectl. It has no node and no controller."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, (api_port, *etcd_ports) = Path(name), _free_ports(3)
        clients, peers = (f"http://127.0.0.1:{port}" for port in etcd_ports)
        sh(f"openssl genrsa -out {folder}/accounts.key 2048")
        (folder / "tokens.csv").write_text("tester,tester,1,system:masters\n")
        etcd = [f"--data-dir={folder}/etcd", f"--listen-peer-urls={peers}"]
        etcd += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
        options = {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": api_port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "service-account-issuer": "tester",
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
            "service-cluster-ip-range": "10.0.0.0/24",
            # A controller would make the default account.
            "disable-admission-plugins": "ServiceAccount",
        }
        log, flags = folder / "log", [f"--{option}={value}" for option, value in options.items()]
        stack.enter_context(running(log, program("etcd"), *etcd))
        stack.enter_context(running(log, program("kube-apiserver"), *flags))
        kubectl = Kubectl(folder, api_port)
        wait_for(lambda: kubectl.attempt("get", "--raw=/readyz").returncode == 0, lambda: log.read_text()[-3000:])
        yield kubectl
