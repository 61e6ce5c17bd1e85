"""Twenty probes, as each tool says them: ten counts by two labels and ten histograms. bcc's are in peers/.

Each adds its own number to the argument, so that no tool can compile one program and use it twenty times.
"""

from __future__ import annotations

from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import expect
from tests.support.daemon import Daemon

PROBES, KEYS = 20, 10


def for_perfbpfd(program: Path) -> tools.Probes:
    def measure(n: int) -> dict[str, object]:
        value = f"arg0 + {n + 1}"
        return {"histogram": {"value": value}} if n % 2 else {"labels": {"comm": "comm", "key": value}}

    return {f"site{n}": {"uprobe": f"{program}:site{n}", **measure(n)} for n in range(PROBES)}


def for_bpftrace(program: Path) -> str:
    def action(n: int) -> str:
        return f"@site{n} = hist(arg0 + {n + 1})" if n % 2 else f"@site{n}[comm, arg0 + {n + 1}] = count()"

    return " ".join(f"uprobe:{program}:site{n} {{ {action(n)}; }}" for n in range(PROBES))


def call_each(program: Path) -> None:
    workload.run(program, "each", PROBES, KEYS)


def check_perfbpfd(daemon: Daemon) -> None:
    recorded = daemon.scrape().by("probe_recorded_total", "probe")
    expect("perfbpfd's counts", recorded, {f"site{n}": KEYS for n in range(PROBES)})


def check_bpftrace(peer: tools.Peer) -> None:
    maps = tools.bpftrace_maps(peer)
    counts = [tools.total_of(maps[f"@site{n}"]) for n in range(PROBES)]
    expect("bpftrace's counts", counts, [KEYS] * PROBES)


def check_bcc(peer: tools.Peer) -> None:
    expect("bcc's counts", peer.advance(), [KEYS] * PROBES)
