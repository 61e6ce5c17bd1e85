"""Churn, reloads and scrapers at once: nothing may grow without end, and the books must balance."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import workloads
from tests.support.daemon import sh, wait_for
from tests.support.kernel import GETPPID
from tests.support.service import Service

ROUNDS, CGROUPS, RELOADS, SCRAPERS = 10, 200, 5, 20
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
  passing: {{kprobe: {GETPPID}, labels: [LABEL], events: [pid]}}
"""


def config(n):
    return CONFIG.replace("LIMIT", str(n + 1)).replace("LABEL", ("comm", "uid")[n % 2])


def usage(service):
    """Measured at rest, once the round's series have expired."""
    service.wait(lambda metrics: not any(metrics.value("probe_series", probe=name) for name in ("jobs", "timed")))
    pid = service.show("MainPID")
    links = [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()]
    return {
        "descriptors": sum(not link.startswith(("socket", "/")) or "memfd" in link for link in links),
        "stored": int(service.show("NFileDescriptorStore")),
        "objects": int(sh("(bpftool prog; bpftool map) | grep -c '^[0-9]'")),
        "resident_kib": int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]),
    }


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
                rounds.append(usage(service))
                print(f"round {n + 1}: {rounds[-1]}", flush=True)
        finally:
            done.set()
            together.abort()
        print(f"{sum(each.result() for each in scrapers)} scrapes")

        metrics, made = service.wait(), ROUNDS * CGROUPS
        assert metrics.value("probe_recorded_total", probe="jobs") == made
        books = metrics.books("timed")
        assert books["hits"] - books.get("filtered", 0) == books["recorded"] == books["events_delivered"] == made
        names = "bpftool -j map dump name pb_cgroups | grep -o '\"key\"' | wc -l"
        wait_for(lambda: int(sh(names)) == 0, "the names of dead cgroups to go")

    early, late = rounds[ROUNDS // 2 - 1], rounds[-1]
    assert late.pop("resident_kib") <= early.pop("resident_kib") * 1.05
    assert late == early
