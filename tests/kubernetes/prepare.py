"""Makes what the guest's test needs, and a guest is too slow to make."""

import json
import tempfile

from tests.kubernetes.api_server import MANIFESTS, WORK, api_server
from tests.support import workloads
from tests.support.daemon import sh

# The DaemonSet and the ConfigMap, as an API server has stored them.
ACCEPTED = WORK / "accepted.json"
WORKLOAD_IMAGE, WORKLOAD_ARCHIVE = "localhost/workload:1", WORK / "workload.oci.tar"


def build_workload_image():
    """It has one file, /target. By default that sleeps, so the image also serves for the pods' sandboxes."""
    target = workloads.build("target", options=("-static",))
    with tempfile.TemporaryDirectory() as folder:
        image = f"--image {folder}/layout:{WORKLOAD_IMAGE}"
        entrypoint = " ".join(f"--config.entrypoint={word}" for word in ("/target", "nap", 4 * 10**9))
        sh(f"umoci init --layout {folder}/layout && umoci new {image} && umoci config {image} {entrypoint}")
        sh(f"umoci insert --rootless {image} {target} /target && tar -cf {WORKLOAD_ARCHIVE} -C {folder}/layout .")


if __name__ == "__main__":
    with api_server() as kubectl:
        kubectl("apply", "--kustomize", MANIFESTS)
        ACCEPTED.write_text(json.dumps({kind: kubectl.get(kind) for kind in ("daemonset", "configmap")}))
    build_workload_image()
