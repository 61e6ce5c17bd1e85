"""Looking at a disposable host's kernel with tools other than the product."""

import contextlib
import errno
import json
import platform
import re
from pathlib import Path

from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.instructions import Opcode, instruction
from perfbpfd.probes.sources.base import Wanted
from perfbpfd.probes.sources.fentry import Fentry
from tests.support.daemon import sh, wait_for

SYSTEM_CALL_PREFIX = {"x86_64": "__x64_sys_", "aarch64": "__arm64_sys_"}[platform.machine()]
GETPPID = f"{SYSTEM_CALL_PREFIX}getppid"


def kprobes():
    """The addresses of all kprobes, private ones too."""
    return sorted(line.split()[0] for line in Path("/sys/kernel/debug/kprobes/list").read_text().splitlines())


def programs():
    return {program["id"]: program for program in json.loads(sh("bpftool -j prog"))}


def tracing_programs():
    """Their names by their ids, without those that systemd puts on cgroups."""
    return {
        number: program.get("name", "")
        for number, program in programs().items()
        if not program["type"].startswith(("cgroup", "lsm"))
    }


@contextlib.contextmanager
def full_trampoline(call):
    """Puts empty fentry programs on a system call's entry point until the kernel takes no more."""
    [site] = Fentry().find(SYSTEM_CALL_PREFIX + call, Facts(), Wanted()).sites
    code = instruction(Opcode.MOVE) + instruction(Opcode.EXIT)
    target = {"expected_attach_type": bpf.TRACE_FENTRY, "attach_btf_id": site.entry.btf_id}
    with contextlib.ExitStack() as stack:
        try:
            while True:
                program = stack.enter_context(bpf.load_program(bpf.PROG_TRACING, code, "filler", b"GPL", **target))
                stack.enter_context(bpf.open_raw_tracepoint(program, None))
        except OSError as error:
            assert error.errno == errno.E2BIG
        yield


@contextlib.contextmanager
def leaving_nothing():
    """Fails unless the kprobes and programs that the block adds are gone once it has ended.

    Yields a function that returns those that it has added so far.
    """

    def present():
        return {*(f"kprobe at {address}" for address in kprobes()), *(f"program {n}" for n in tracing_programs())}

    def added():
        return present() - before

    before = present()
    yield added
    wait_for(lambda: not added(), lambda: f"the kernel to drop {sorted(added())}")


def without_symbols(folder):
    """The prefix of a command that may not read /proc/kallsyms."""
    (folder / "closed").touch(0)
    hide = f'mount --bind {folder}/closed /proc/kallsyms && exec "$@"'
    obey_modes = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
    return ["unshare", "-m", "sh", "-c", hide, "sh", *obey_modes]


def block_softirqs():
    """The kernel's own count, over all CPUs."""
    return sum(map(int, re.search(r"BLOCK:(.*)", Path("/proc/softirqs").read_text())[1].split()))


def device_interrupts(name):
    """The kernel's own count of the runs of handlers with this in their names. An interrupt runs all of its line's."""
    lines = Path("/proc/interrupts").read_text().splitlines()
    cpus = len(lines[0].split())
    return sum(sum(map(int, line.split()[1 : 1 + cpus])) * line.count(f" {name}") for line in lines if name in line)


def bpf_symbols():
    lines = sh(r"grep -F '[bpf]' /proc/kallsyms || true").splitlines()
    return {(int(address, 16), name) for address, _, name, _ in map(str.split, lines)}
