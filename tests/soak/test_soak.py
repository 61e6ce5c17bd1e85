"""Churn, reloads and scrapers at once: nothing may grow without end, and the books must balance."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support import workloads
from tests.support.daemon import get, sh, wait_for
from tests.support.kernel import GETPPID
from tests.support.pods import Pod
from tests.support.service import PORT, Service

ROUNDS, CGROUPS, PODS, RELOADS, SCRAPERS = 24, 4000, 10, 3, 20
# By the end of this round, the daemon's table of the latest cgroups has its final size.
BASELINE_ROUND = 6
EXPIRING = ("jobs", "timed", "of_pods")
CONFIG = f"""
probes:
  jobs: {{kprobe: {GETPPID}, filter: "comm == job, uid < LIMIT", labels: [unit, pid], max_series: 256, expire: 10s}}
  timed:
    syscall: getppid
    filter: comm == job
    latency:
    labels: [cgroup]
    events: [cgroup]
    max_series: 64
    expire: 10s
  of_pods: {{syscall: getppid, filter: comm == tenant, labels: [namespace, pod, container], expire: 10s}}
  stacks: {{syscall: getppid, filter: comm == job, profile: [user, kernel]}}
  passing: {{kprobe: {GETPPID}, labels: [LABEL], events: [pid]}}
"""


def config(n):
    return CONFIG.replace("LIMIT", str(n + 1)).replace("LABEL", ("comm", "uid")[n % 2])


def usage(service):
    """Measured at rest, once the round's series have expired."""
    service.wait(lambda metrics: not any(metrics.value("probe_series", probe=name) for name in EXPIRING))
    pid = service.show("MainPID")
    daemon = psutil.Process(int(pid))
    links = [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()]
    resident, rings = zip(*map(memory_kib, (daemon, *sorted_children(daemon))), strict=True)
    return {
        "descriptors": sum(not link.startswith(("socket", "/")) or "memfd" in link for link in links),
        "stored": int(service.show("NFileDescriptorStore")),
        "objects": int(sh("(bpftool prog; bpftool map) | grep -c '^[0-9]'")),
        "rings_kib": rings,
        "resident_kib": resident,
    }


def memory_kib(process):
    """All that is resident outside the rings, shared or not, and the full size of the rings.

    A ring's pages become resident one by one until it has gone round once, which is no growth.
    """
    mappings = process.memory_maps(grouped=False)
    resident = sum(each.rss for each in mappings if "[perf_event]" not in each.path)
    rings = sum(each.size for each in mappings if "[perf_event]" in each.path)
    return resident >> 10, rings >> 10


def sorted_children(daemon):
    """The front, and then the unwinder."""
    return sorted(daemon.children(), key=lambda child: "serve.front" not in " ".join(child.cmdline()))


def run_pods(service, work, first):
    """Pods come, make ten calls each, and go once their series have been seen."""
    pods = [Pod(Path("/var/log"), "soak", f"pod-{n}").make_folder().make_link() for n in range(first, first + PODS)]
    for pod in pods:
        cgroup = Path("/sys/fs/cgroup/node", pod.cgroup)
        cgroup.mkdir(parents=True)
        sh(f"echo $$ >{cgroup}/cgroup.procs && exec {work} name tenant getppid 10")
        cgroup.rmdir()
        cgroup.parent.rmdir()
    service.wait(lambda metrics: metrics.value("of_pods_total", pod=pods[-1].names[1]) == 10)
    for pod in pods:
        pod.remove()


def test_soak():
    assert os.environ.get("PERFBPFD_DISPOSABLE_HOST") == "1", "run this with: make soak"
    work, done, rounds = workloads.build("kernel"), threading.Event(), []

    with Service(config(0)) as service, ThreadPoolExecutor(SCRAPERS + 1) as pool:
        together = threading.Barrier(SCRAPERS, action=lambda: done.wait(10))

        def scrape():
            last = count = 0
            while not done.is_set():
                hits = service.try_scrape().value("probe_hits_total", probe="jobs")
                assert hits >= last
                last, count = hits, count + 1
                try:
                    together.wait()
                except threading.BrokenBarrierError:
                    break
            return count

        scrapers = [pool.submit(scrape) for _ in range(SCRAPERS)]
        try:
            for n in range(ROUNDS):
                churn = pool.submit(workloads.run, work, "name", "job", "cgroups", n * CGROUPS, CGROUPS)
                for reload in range(RELOADS):
                    service.write(config(n * RELOADS + reload + 1))
                    service.systemctl("reload")
                churn.result()
                run_pods(service, work, n * PODS)
                folded = get(PORT, "/profile/stacks?format=folded").body.decode()
                assert sum(int(line.rpartition(" ")[2]) for line in folded.splitlines()) == (n + 1) * CGROUPS
                rounds.append(usage(service))
                print(f"round {n + 1}: {rounds[-1]}", flush=True)
        finally:
            done.set()
            together.abort()
        print(f"{sum(each.result() for each in scrapers)} scrapes")

        metrics, made = service.wait(), ROUNDS * CGROUPS
        assert metrics.value("probe_recorded_total", probe="jobs") == made
        assert metrics.value("probe_recorded_total", probe="of_pods") == ROUNDS * PODS * 10
        books = metrics.books("timed")
        assert books["hits"] - books.get("filtered", 0) == books["recorded"] == books["events_delivered"] == made
        names = "bpftool -j map dump name pb_cgroups | grep -o '\"key\"' | wc -l"
        wait_for(lambda: int(sh(names)) == 0, "the names of dead cgroups to go")

    # The plateau: in no later round is a process larger by more than a twentieth, and all else stays as it is.
    early, *later = rounds[BASELINE_ROUND - 1 :]
    baseline = early.pop("resident_kib")
    for late in later:
        for before, after in zip(baseline, late.pop("resident_kib"), strict=True):
            assert after <= before * 1.05
        assert late == early
