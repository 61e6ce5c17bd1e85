"""Attaching and removing 500 sites of one glob: through multi-links, through perf events, and with bpftrace.

Those in the kernel are measured in a guest with Linux 6.12, which has kprobe_multi.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from perfbpfd import Engine

SITES = 500
KERNEL_GLOB = "tcp_*"


def _perfbpfd(probe: dict[str, Any], cache: Path, check: Callable[[Engine], None]) -> float:
    """The seconds to attach and to remove it, with its code in the cache or being compiled."""
    with Engine(cache) as engine:
        began = time.perf_counter()
        engine.apply(json.dumps({"inventory": False, "probes": {"wide": probe}}))
        attaching = time.perf_counter() - began
        check(engine)
        began = time.perf_counter()
    return attaching + time.perf_counter() - began


def _bpftrace(script: str) -> float:
    began = time.perf_counter()
    os.environ["BPFTRACE_MAX_PROBES"] = os.environ["BPFTRACE_MAX_BPF_PROGS"] = str(4 * SITES)
    # It ends by itself, since it can miss a signal that comes just as it is ready.
    with tools.bpftrace(script + " interval:ms:10 /@ready/ { exit(); }") as peer:
        peer.finish()
    return time.perf_counter() - began


def _row(what: str, linked: float, apart: float, bpftrace: float) -> Row:
    figures = {"perfbpfd": linked, "bpftrace": bpftrace, "multi_links: false": apart}
    return Row(f"attaching and removing {what}", "s", figures, "a tenth, or bpftrace's", max(apart / 10, bpftrace))


def _in_user_code(folder: Path) -> Row:
    functions = "".join(f"__attribute__((noipa)) int wide{n}(int n) {{ return n + {n}; }}\n" for n in range(SITES))
    calls = "".join(f"wide{n}(0);" for n in range(SITES))
    program = folder / "wide"
    source = f"{functions}int main(void) {{ {calls} }}"
    subprocess.run(["gcc", "-O1", "-o", program, "-xc", "-"], input=source, text=True, check=True)

    def check(engine: Engine) -> None:
        subprocess.run([program], check=True)
        expect("perfbpfd's calls", engine.snapshot().value("perfbpfd_wide_seconds_count"), SITES)

    probe = {"uprobe": f"{program}:wide*", "latency": {}}
    linked, apart = (_perfbpfd({**probe, "multi_links": links}, folder / "cache", check) for links in (True, False))
    return _row("500 timed user sites", linked, apart, _bpftrace(_timing(f"{program}:wide*")))


def _timing(target: str) -> str:
    return f"uprobe:{target} {{ @since[tid] = nsecs; }} uretprobe:{target} {{ @ = hist(nsecs - @since[tid]); }}"


def _in_guest(program: Path) -> None:
    def check(engine: Engine) -> None:
        subprocess.run(["ss", "-t"], check=True, stdout=subprocess.DEVNULL)
        expect("perfbpfd's state", engine.snapshot().value("perfbpfd_probe_up"), 1)

    cache, probe = program.parent / "cache", {"kprobe": KERNEL_GLOB}
    _perfbpfd(probe, cache, check)
    times = [_perfbpfd({**probe, "multi_links": links}, cache, check) for links in (True, False)]
    times.append(_bpftrace(f"kprobe:{KERNEL_GLOB} {{ @ = count(); }}"))
    Path(os.environ["OUT"], "wide.json").write_text(json.dumps(times))


def measure(folder: Path) -> Iterator[Row]:
    yield _in_user_code(folder)
    tools.in_guest("wide_globs", workload.build("calls", folder), "--kernel", tools.NEWER_KERNEL, "--host-compiler")
    yield _row(f"{KERNEL_GLOB}, in a guest", *json.loads((folder / "wide.json").read_text()))


if __name__ == "__main__":
    _in_guest(Path(sys.argv[1]))
