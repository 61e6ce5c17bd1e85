"""The kernel's own counters, read without perfbpfd."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import struct
import time
from collections import Counter
from pathlib import Path

from tests.matrix.load.disks import SECTOR, block
from tests.matrix.load.units import number_in

# The columns of /proc/diskstats, after the device's numbers and name.
_DISK_REQUESTS = {"read": 0, "write": 4, "discard": 11, "flush": 15}
_DISK_MILLISECONDS = {"read": 3, "write": 7, "discard": 14, "flush": 16}
_DISK_SECTORS = {"read": 2, "write": 6}
# Of a struct acct_v3, only its ac_exitcode.
_ACCOUNTING_RECORD = struct.Struct("4xI56x")


def forks():
    return number_in("/proc/stat", "processes")


def vmstat(name):
    return number_in("/proc/vmstat", name)


def modules():
    return {line.split()[0] for line in Path("/proc/modules").read_text().splitlines()}


def softirqs():
    """The runs of each kind of softirq, on all CPUs together."""
    lines = map(str.split, Path("/proc/softirqs").read_text().splitlines()[1:])
    return {kind[:-1].lower(): sum(map(int, counts)) for kind, *counts in lines}


def device_interrupts():
    """The runs of each device's handler. An interrupt runs all handlers of its line."""
    heading, *lines = Path("/proc/interrupts").read_text().splitlines()
    cpus, runs = len(heading.split()), Counter()
    for line in lines:
        if handlers := re.match(r" *\d+:.*-(?:edge|fasteoi|level) +(.+)", line):
            for handler in handlers[1].split(", "):
                runs[handler] += sum(map(int, line.split()[1 : 1 + cpus]))
    return dict(runs)


def diskstats(device):
    """A device's `requests`, `seconds` and `bytes`, each by operation."""
    lines = map(str.split, Path("/proc/diskstats").read_text().splitlines())
    [columns] = [[int(column) for column in line[3:]] for line in lines if line[2] == device]
    return {
        "requests": {operation: columns[at] for operation, at in _DISK_REQUESTS.items()},
        "seconds": {operation: columns[at] / 1e3 for operation, at in _DISK_MILLISECONDS.items()},
        "bytes": {operation: columns[at] * SECTOR for operation, at in _DISK_SECTORS.items()},
    }


def io_stat(unit, device):
    """The bytes that a unit has read from a device and written to it."""
    numbers = (block(device) / "dev").read_text().strip()
    found = re.search(rf"^{numbers} rbytes=(\d+) wbytes=(\d+)", (unit.path / "io.stat").read_text(), re.MULTILINE)
    return {"read": int(found[1]), "write": int(found[2])} if found else {}


def wait_for_memory_stat():
    """memory.stat lags: the kernel adds up small changes only every 2 s."""
    time.sleep(3)


def run_delay(unit):
    """The seconds for which a unit's present threads have waited for a CPU."""
    return sum(int(Path(f"/proc/{thread}/schedstat").read_text().split()[1]) for thread in unit.threads()) / 1e9


def context_switches(unit, kind):
    """The `voluntary` or `nonvoluntary` switches of a unit's present threads."""
    return sum(number_in(f"/proc/{thread}/status", f"{kind}_ctxt_switches:") for thread in unit.threads())


def sleep_time(unit):
    """The seconds for which a unit's present threads have slept or been blocked. It needs kernel.sched_schedstats."""
    files = [Path(f"/proc/{thread}/sched").read_text() for thread in unit.threads()]
    return sum(float(re.search(r"sum_sleep_runtime +: +(\S+)", text)[1]) for text in files) / 1e3


def _ask_generic_netlink(family, command, attribute, value):
    """The attributes of the kernel's answer to a request that has one attribute."""
    netlink_generic, is_request, headers = 16, 1, struct.Struct("IHHIIBBxx")
    body = struct.pack("HH", 4 + len(value), attribute) + value + bytes(-len(value) % 4)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink_generic) as kernel:
        kernel.send(headers.pack(headers.size + len(body), family, is_request, 0, 0, command, 1) + body)
        return _attributes(kernel.recv(4096)[headers.size :])


def _attributes(data):
    found = {}
    while data:
        length, kind = struct.unpack_from("HH", data)
        found[kind], data = data[4:length], data[length + -length % 4 :]
    return found


def reclaim_delay(unit):
    """How often a unit's present threads have reclaimed memory, and for how many seconds.

    This is the kernel's delay accounting, which needs kernel.task_delayacct.
    """
    # From <linux/genetlink.h> and <linux/taskstats.h>.
    controller, get_family, family_id, family_name = 16, 3, 1, 2
    get, by_thread, statistics, of_thread, freepages_count = 1, 1, 3, 4, 312
    [family] = struct.unpack("H", _ask_generic_netlink(controller, get_family, family_name, b"TASKSTATS\0")[family_id])
    answers = [_ask_generic_netlink(family, get, by_thread, struct.pack("I", thread)) for thread in unit.threads()]
    figures = [struct.unpack_from("QQ", _attributes(each[of_thread])[statistics], freepages_count) for each in answers]
    return sum(count for count, _ in figures), sum(delay for _, delay in figures) / 1e9


@contextlib.contextmanager
def deaths_by_signal(folder):
    """Yields a Counter. After the block, it has the processes that each signal has ended, as acct(2) saw them."""
    libc, records, deaths = ctypes.CDLL(None, use_errno=True), folder / "accounting", Counter()
    records.write_bytes(b"")
    assert libc.acct(bytes(records)) == 0, os.strerror(ctypes.get_errno())
    try:
        yield deaths
    finally:
        libc.acct(None)
    statuses = [status for (status,) in _ACCOUNTING_RECORD.iter_unpack(records.read_bytes())]
    deaths.update(signal.Signals(os.WTERMSIG(status)).name for status in statuses if os.WIFSIGNALED(status))
