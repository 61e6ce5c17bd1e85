"""The DaemonSet's own pod counts other pods' calls, under a real kubelet."""

import base64
import contextlib
import json
import os
import secrets
from pathlib import Path

import bcrypt
import psutil
import pytest

from perfbpfd import __version__
from tests.kubernetes.node import NODE_NAME, Node, prepare_machine
from tests.kubernetes.prepare import ACCEPTED, WORKLOAD_ARCHIVE, WORKLOAD_IMAGE
from tests.support.daemon import ROOT, fronts_of, get
from tests.support.metrics import Metrics
from tests.support.workloads import has_breakpoint

PORT = 19435
PASSWORD = secrets.token_hex().encode()
WITH_PASSWORD = {"Authorization": b"Basic " + base64.b64encode(b"prometheus:" + PASSWORD)}
# An emulated processor cannot read the kubelet's and the runtime's large binaries within the unwinder's time limit.
ONLY_THE_WORKLOAD = """
probes:
  cpu_profile: {filter: comm == target}
"""
PROBES = """\
  renames: {syscall: prctl, filter: comm == target, labels: [namespace, pod, container]}
  in_jobs: {syscall: prctl, filter: 'comm == target, namespace == jobs', labels: [cgroup]}
  calls: {uprobe: "/target:call", labels: [pod], profile: [user]}
  started: {tracepoint: "sched:sched_process_exec", labels: {container: container, file: args.filename}}
"""


@pytest.fixture(scope="module", autouse=True)
def machine():
    assert os.environ.get("PERFBPFD_DISPOSABLE_HOST") == "1", "run these with: make test-kubernetes"
    prepare_machine()


class Volume:
    """A pod that is a file cannot name a ConfigMap or a Secret, so this folder changes as the kubelet's would."""

    def __init__(self, folder, file, text):
        self.folder, self._file, self._versions = folder, file, 0
        self.publish(text)
        (folder / file).symlink_to(f"..data/{file}")

    def publish(self, text):
        self._versions += 1
        version = self.folder / f"..{self._versions}"
        version.mkdir(parents=True)
        (version / self._file).write_text(text)
        (self.folder / "..new").symlink_to(version.name)
        (self.folder / "..new").replace(self.folder / "..data")


def daemon_pod(template, **stand_ins):
    """`stand_ins` has a Volume for each kind of the template's volumes that it replaces."""
    volumes = list(template["volumes"])
    for kind, stand_in in stand_ins.items():
        [index] = (n for n, each in enumerate(volumes) if kind in each)
        volumes[index] = {"name": volumes[index]["name"], "hostPath": {"path": str(stand_in.folder)}}
    return template | {"volumes": volumes}


def workload_pod(container, gates, *steps):
    """It sees the folder of `gates`, at which the step `join` waits for a reader."""
    return {
        "hostNetwork": True,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "gates", "hostPath": {"path": str(gates)}}],
        "containers": [
            {
                "name": container,
                "image": WORKLOAD_IMAGE,
                "command": ["/target", *map(str, steps)],
                "volumeMounts": [{"name": "gates", "mountPath": "/gates"}],
            }
        ],
    }


def scrape():
    return Metrics(get(PORT, headers=WITH_PASSWORD).body.decode())


def process_with(word):
    return next((each for each in psutil.process_iter(["cmdline"]) if word in (each.info["cmdline"] or ())), None)


@pytest.mark.parametrize("driver", ["systemd", "cgroupfs"])
def test_two_pods_are_counted_exactly_under_their_names(driver, tmp_path):
    accepted = json.loads(ACCEPTED.read_text())
    template, shipped = accepted["daemonset"]["spec"]["template"]["spec"], accepted["configmap"]["data"]
    [archive] = (ROOT / "dist").glob(f"perfbpfd_{__version__}_*.oci.tar")
    images = {template["containers"][0]["image"]: archive, WORKLOAD_IMAGE: WORKLOAD_ARCHIVE}
    config_map = Volume(tmp_path / "config", "perfbpfd.yaml", shipped["perfbpfd.yaml"] + ONLY_THE_WORKLOAD)
    hashed = bcrypt.hashpw(PASSWORD, bcrypt.gensalt(4)).decode()
    secret = Volume(tmp_path / "secret", "web.yml", f"basic_auth_users: {{prometheus: '{hashed}'}}")
    # Logs are found by a pod's name, and those of the other driver's pods may still be there.
    agent, web, brief = f"perfbpfd-{driver}", f"web-{driver}", f"brief-{driver}"
    for gate in ("first", "second"):
        os.mkfifo(tmp_path / gate)

    with Node(tmp_path, driver).running(images) as node:

        def is_ready():
            with contextlib.suppress(ConnectionError):
                return get(PORT, "/-/ready").status == 200

        node.add_pod("perfbpfd", agent, daemon_pod(template, configMap=config_map, secret=secret))
        node.wait_for("the daemon", is_ready)
        paths = ("/-/healthy", "/metrics", "/", "/profile/calls")
        assert [get(PORT, path).status for path in paths] == [200, 401, 401, 401]
        assert set(scrape().by("probe_up", "probe").values()) == {1}, node.output(agent)
        config_map.publish(shipped["perfbpfd.yaml"] + ONLY_THE_WORKLOAD + PROBES)
        node.wait_for("the reload", lambda: "reloaded: " in node.output(agent))

        steps = ["join", "/gates/first", "count", 900, "join", "/gates/second", "nap", 4 * 10**9]
        node.add_pod("shop", web, workload_pod("server", tmp_path, *["name", "target"] * 50, *steps))
        node.add_pod("jobs", brief, workload_pod("task", tmp_path, *["name", "target"] * 70, "nap", 10**6, "pid"))
        node.wait_for("the brief pod to end", lambda: "stdout F 1" in node.output(brief))
        node.remove_pod(brief)
        server = node.wait_for("the other pod", lambda: process_with("/gates/first"))
        node.wait_for("its uprobe", lambda: has_breakpoint(server) and scrape().state("calls") == ("attached", ""))
        for gate in ("first", "second"):
            with (tmp_path / gate).open("rb") as opened:
                opened.read(1)
        node.wait_for(
            "the brief pod's files to go", lambda: not any(link.exists() for link in node.container_links(brief))
        )

        metrics = scrape()
        assert metrics.by("renames_total", "namespace", "pod", "container") == {
            ("shop", f"{web}-{NODE_NAME}", "server"): 50,
            ("jobs", f"{brief}-{NODE_NAME}", "task"): 70,
        }
        [(path, in_jobs)] = metrics.by("in_jobs_total", "cgroup").items()
        assert path.startswith("/kubepods.slice/kubepods-" if driver == "systemd" else "/kubepods/besteffort/pod")
        assert (in_jobs, metrics.books("in_jobs").get("unnamed")) == (70, None)
        assert metrics.by("calls_total", "pod") == {f"{web}-{NODE_NAME}": 900}
        assert get(PORT, "/profile/calls?format=folded", WITH_PASSWORD).body.endswith(b";main;calls;call 900\n")
        # runc starts a copy of itself, which it may already have moved into the container's cgroup.
        started = metrics.by("started_total", "file", container="task")
        assert started["/target"] == 1
        assert all(file == "/target" or file.startswith("/dev/fd/") for file in started), started
        execs = metrics.value("execs_total", namespace="jobs", pod=f"{brief}-{NODE_NAME}", container="task")
        assert execs == sum(started.values())

        status = node.execute(agent, "/usr/bin/perfbpfd", "status")
        assert (status.returncode, "renames" in status.stdout) == (0, True), status.stderr
        daemon = process_with("--watch-config")
        [front] = fronts_of(daemon.pid)
        assert "CapPrm:\t0000000000000000" in Path(f"/proc/{front.pid}/status").read_text()
        cgroup = Path(f"/proc/{daemon.pid}/cgroup").read_text().strip().removeprefix("0::")
        peak = int(Path(f"/sys/fs/cgroup{cgroup}/memory.peak").read_text())
        print(f"\nThe brief pod started {started}.")
        print(f"The daemon's pod took at most {peak / 1e6:.0f} MB. It logged:\n{node.output(agent)}")
        assert "warning" not in node.output(agent)
