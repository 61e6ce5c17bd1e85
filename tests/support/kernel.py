"""Looking at a disposable host's kernel with tools other than the product."""

import json
import platform
from pathlib import Path

from tests.support.daemon import sh

GETPPID = {"x86_64": "__x64_sys_getppid", "aarch64": "__arm64_sys_getppid"}[platform.machine()]


def kprobes():
    """The addresses of all kprobes, private ones too."""
    return sorted(line.split()[0] for line in Path("/sys/kernel/debug/kprobes/list").read_text().splitlines())


def programs():
    return {program["id"]: program for program in json.loads(sh("bpftool -j prog"))}


def tracing_programs():
    """Without those that systemd puts on cgroups."""
    return sorted(number for number, program in programs().items() if not program["type"].startswith(("cgroup", "lsm")))


def bpf_symbols():
    lines = sh(r"grep -F '[bpf]' /proc/kallsyms || true").splitlines()
    return {(int(address, 16), name) for address, _, name, _ in map(str.split, lines)}
