"""The names of Kubernetes, from cgroups and folders that are laid out as the kubelet does."""

import itertools

import pytest

from perfbpfd.reading.readers.pods import NAME_PATIENCE
from tests.support.daemon import wait_for
from tests.support.pods import Pod
from tests.support.workloads import run

OWNED = 'owned: {uprobe: "TARGET:call", labels: [namespace, pod, container]}'


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFBPFD_KUBELET_LOGS", str(tmp_path / "log"))
    return tmp_path / "log"


def owners(metrics):
    return metrics.by("owned_total", "namespace", "pod", "container")


def test_labels_filters_and_events_under_both_drivers(start, logs, in_cgroup, target):
    pods = [
        Pod(logs, "shop", "web-1"),
        Pod(logs, "shop", "db.main", "side-car", driver="cgroupfs"),
        Pod(logs, "kube-system", "etcd-node", "etcd", is_static=True),
        Pod(logs, "shop", "web-" + "x" * 200, driver="cgroupfs"),
    ]
    for pod in pods:
        pod.make_folder().make_link()
    daemon = start(f"""
        {OWNED}
        shop: {{uprobe: "TARGET:call", filter: namespace == shop, events: [pod, container]}}
        web: {{uprobe: "TARGET:call", filter: 'pod(task) ~ "web-*"', latency: , labels: [namespace, pod]}}
        long: {{uprobe: "TARGET:call", filter: 'pod ~ "*xx" || namespace != shop'}}
        outside: {{uprobe: "TARGET:call", filter: 'pod == ""'}}
    """)
    for pod, calls in zip(pods, (1, 2, 4, 8), strict=True):
        in_cgroup(pod.cgroup, "count", calls)
    in_cgroup("podcast.service", "count", 16)
    run(target, "count", 32)
    metrics = daemon.scrape()
    assert owners(metrics) == {("", "", ""): 48} | {pod.names: 2**n for n, pod in enumerate(pods)}
    assert metrics.books("shop") == {"hits": 63, "recorded": 11, "filtered": 52, "events_delivered": 11}
    assert metrics.by("web_seconds_count", "namespace", "pod") == {pods[0].names[:2]: 1, pods[3].names[:2]: 8}
    assert (metrics.value("long_total"), metrics.value("outside_total")) == (60, 48)
    assert {(event["pod"], event["container"]) for event in daemon.events("shop", 11)} == {
        pod.names[1:] for pod in pods if pod.names[0] == "shop"
    }


def test_a_late_name_gets_the_earlier_hits_and_outlives_the_pod_and_the_daemon(keeper, configure, logs, in_cgroup):
    pod = Pod(logs, "shop", "web-1").make_folder()
    with keeper.start(configure(OWNED)) as daemon:
        in_cgroup(pod.cgroup, "count", 3)
        assert owners(daemon.scrape()) == {}
        pod.make_link()
        assert owners(daemon.scrape()) == {pod.names: 3}
        pod.remove()
        in_cgroup(pod.cgroup, "count", 4)
        assert owners(daemon.scrape()) == {pod.names: 7}
    with keeper.start(configure(OWNED)) as daemon:
        assert owners(daemon.scrape()) == {pod.names: 7}


def test_filters_book_what_they_cannot_judge_and_a_pod_may_go_between_scrapes(start, logs, in_cgroup):
    daemon = start(f'{OWNED}\nshop: {{uprobe: "TARGET:call", filter: namespace == shop}}')
    pod = Pod(logs, "shop", "web-1")
    in_cgroup(pod.cgroup, "count", 3)
    assert daemon.scrape().books("shop") == {"hits": 3, "unnamed": 3}
    pod.make_folder().make_link()
    assert owners(daemon.scrape()) == {pod.names: 3}
    in_cgroup(pod.cgroup, "count", 4)
    assert daemon.scrape().books("shop") == {"hits": 7, "recorded": 4, "unnamed": 3}
    numbers = itertools.count()

    def is_named_without_a_scrape():
        brief = Pod(logs, "jobs", f"job-{next(numbers)}").make_folder().make_link()
        in_cgroup(brief.cgroup, "count", 5)
        brief.remove()
        return owners(daemon.scrape()).get(brief.names) == 5

    # The folders are new, and are watched only after a moment.
    wait_for(is_named_without_a_scrape)


def test_hits_wait_for_a_name_only_so_long(engine, configure, clock, scrape, logs, in_cgroup):
    engine.apply(configure(OWNED))
    known, unknown = Pod(logs, "shop", "web-1").make_folder().make_link(), Pod(logs, "shop", "web-2")
    in_cgroup(known.sandbox, "count", 1)
    in_cgroup(unknown.cgroup, "count", 2)
    assert owners(scrape()) == {}
    clock.jump(NAME_PATIENCE)
    assert owners(scrape()) == {("shop", "web-1", ""): 1, ("[unknown]",) * 3: 2}
    assert scrape().books("owned") == {"hits": 3, "recorded": 3}


def test_hits_go_on_waiting_for_their_name_when_the_maps_change(
    engine, configure, scrape, as_time_passes, logs, in_cgroup
):
    late, never = Pod(logs, "shop", "web-1"), Pod(logs, "shop", "web-2")
    engine.apply(configure(OWNED))
    in_cgroup(late.cgroup, "count", 2)
    in_cgroup(never.cgroup, "count", 3)
    engine.apply(configure(OWNED.replace("labels", "max_series: 5, labels")))
    with_old_maps = scrape().value("probe_map_bytes")
    late.make_folder().make_link()
    assert wait_for(lambda: owners(scrape())) == {late.names: 2}
    metrics = as_time_passes(lambda metrics: metrics.value("probe_map_bytes") < with_old_maps, step=10)
    assert owners(metrics) == {late.names: 2, ("[unknown]",) * 3: 3}
    assert metrics.books("owned") == {"hits": 5, "recorded": 5}


def test_pods_that_have_gone_make_room(engine, configure, as_time_passes, scrape, logs, in_cgroup):
    engine.apply(configure(OWNED.replace("labels", "max_series: 4, labels")))
    for generation in range(2):
        pods = [Pod(logs, "jobs", f"job-{generation}-{n}").make_folder().make_link() for n in range(3)]
        for pod in pods:
            in_cgroup(pod.cgroup, "count", 2)
        assert owners(scrape()) == {pod.names: 2 for pod in pods}
        as_time_passes(lambda metrics: not owners(metrics), step=10)
    assert scrape().books("owned") == {"hits": 12, "recorded": 12}


def test_a_name_that_is_found_once_serves_later_clauses(start, logs, in_cgroup):
    """A name that only some hits look up must not pass for one that all have."""
    pods = [Pod(logs, "shop", "web-1"), Pod(logs, "shop", "web-2"), Pod(logs, "jobs", "web-3")]
    for pod in pods:
        pod.make_folder().make_link()
    others = ", ".join(f"namespace != n{n}, pod != p{n}" for n in range(3))
    daemon = start(f"""
        many: {{uprobe: "TARGET:call", filter: "{others}, namespace == shop, pod != web-1"}}
        later: {{uprobe: "TARGET:call", filter: "pid > 0 || pod == web-1, pod != web-2"}}
    """)
    for pod, calls in zip(pods, (1, 2, 4), strict=True):
        in_cgroup(pod.cgroup, "count", calls)
    metrics = daemon.scrape()
    assert metrics.books("many") == {"hits": 7, "recorded": 2, "filtered": 5}
    assert metrics.books("later") == {"hits": 7, "recorded": 5, "filtered": 2}
