"""A real API server accepts the manifests. This runs outside the guest, and starts no container."""

import pytest

from perfbpfd import __version__
from perfbpfd.probes.config.load import load_text
from tests.kubernetes.api_server import MANIFESTS, api_server

# The operator's own definition is not at hand, so this one takes any fields.
POD_MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "podmonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "PodMonitor", "plural": "podmonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


@pytest.fixture(scope="module")
def kubectl():
    with api_server() as kubectl:
        kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS)
        yield kubectl


def test_the_namespace_admits_the_daemon_sets_pod(kubectl):
    template = kubectl.get("daemonset")["spec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "perfbpfd"}, "spec": template["spec"]}
    kubectl("create", "--namespace=perfbpfd", "--filename=-", manifest=pod)
    [container] = kubectl.get("pod")["spec"]["containers"]
    assert container["image"] == f"localhost/perfbpfd:{__version__}"
    # With SYS_ADMIN alone, CRI-O's seccomp profile refuses perf_event_open.
    assert "PERFMON" in container["securityContext"]["capabilities"]["add"]
    assert load_text(kubectl.get("configmap")["data"]["perfbpfd.yaml"]).probes


def test_the_pod_monitor_selects_its_port_and_has_its_password(kubectl):
    kubectl("apply", "--filename=-", manifest=POD_MONITORS)
    kubectl("wait", "--for=condition=Established", "--filename=-", manifest=POD_MONITORS)
    kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS / "podmonitor")
    monitor, template = kubectl.get("podmonitor")["spec"], kubectl.get("daemonset")["spec"]["template"]
    assert monitor["selector"]["matchLabels"] == template["metadata"]["labels"]
    [endpoint], [port] = monitor["podMetricsEndpoints"], template["spec"]["containers"][0]["ports"]
    assert (endpoint["port"], endpoint["honorLabels"]) == (port["name"], True)
    assert monitor["scrapeClassicHistograms"] is True
    [secret] = (each["secret"]["secretName"] for each in template["spec"]["volumes"] if "secret" in each)
    assert endpoint["basicAuth"] == {key: {"name": secret, "key": key} for key in ("username", "password")}


def test_no_pod_can_start_until_its_user_has_made_a_password(kubectl):
    assert kubectl("get", "secrets", "--all-namespaces", "--output=name") == ""
    volumes = kubectl.get("daemonset")["spec"]["template"]["spec"]["volumes"]
    # Without `optional`, the kubelet waits for the Secret.
    secrets = [each["secret"] for each in volumes if "secret" in each]
    assert secrets == [{"secretName": "perfbpfd-web", "defaultMode": 0o400}]
