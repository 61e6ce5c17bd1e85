"""The whole cost of each job of jobs.py: the guest instructions that it adds to a call, with those of its hooks."""

from __future__ import annotations

import json
import platform
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.jobs import JOBS
from benchmarks.results import Row

UNIT = "instructions"
# Each group of tools gets a guest of its own. Counts of instructions do not depend on what else the host runs.
_GUESTS = (("perfbpfd", "libbpf"), ("bpftrace",))


def build(folder: Path) -> None:
    """The workloads, and libbpf's side."""
    workload.build("syscalls", folder)
    workload.build("round_trips", folder)
    machine = platform.machine()
    for_bpf = ["-target", "bpf", f"-D__TARGET_ARCH_{'arm64' if machine == 'aarch64' else 'x86'}"]
    options = ["-O2", "-g", "-Wall", "-Werror", f"-I/usr/include/{machine}-linux-gnu"]
    jobs, loader = tools.PEERS / "libbpf_jobs.bpf.c", tools.PEERS / "libbpf_loader.c"
    subprocess.run(["clang", *for_bpf, *options, "-c", jobs, "-o", folder / "libbpf_jobs.o"], check=True)
    subprocess.run(["gcc", *options, loader, "-lbpf", "-o", folder / "libbpf_loader"], check=True)


def measure(folder: Path) -> Iterator[Row]:
    def in_guest(names: tuple[str, ...]) -> None:
        tools.in_guest("hits_in_guest", folder / "+".join(names), *tools.COUNTING_GUEST)

    build(folder)
    with ThreadPoolExecutor() as pool:
        list(pool.map(in_guest, _GUESTS))
    costs = {tool: json.loads((folder / f"{tool}.json").read_text()) for names in _GUESTS for tool in names}
    for name, instructions in costs["perfbpfd"]["bare"].items():
        yield Row(f"a bare {name}", UNIT, {"no probe": round(instructions)})
    for name, job in JOBS.items():
        figures = {tool: round(each["added"][name]) for tool, each in costs.items() if name in each["added"]}
        yield Row(job.what, UNIT, figures, "the target", job.limit)
