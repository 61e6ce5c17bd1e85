"""A kernel's facts as files, for planning without privilege. The types are those of the running kernel."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

from perfbpfd.compiling.compiler.plan import plan
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.load import load_text

SYMBOLS = [
    "vfs_write", "__pfx_vfs_write", "vfs_write.cold", "vfs_read", "vfs_read.part.0", "vfs_twin", "vfs_twin",
    "vfs_quiet", "vfs_banned", "vfs_rcu_walk", "cloned.isra.0", "cloned.constprop.1.isra.0", "pieces.part.0",
    "both", "both.isra.0", "do_mmap", "ksys_dup3", "sender\t[tunnel]", "sender\t[bridge]", "early\t[slow]",
]  # fmt: skip
FILES = {
    "proc/kallsyms": "".join(f"{0xFFFFFFFF81000000 + 256 * n:x} t {name}\n" for n, name in enumerate(SYMBOLS))
    + "ffffffff81000000 T alias_of_write\n",
    "proc/self/mounts": "none /sys/fs/cgroup cgroup2 rw 0 0\n",
    "proc/sys/kernel/osrelease": "recorded\n",
    "lib/modules/recorded/modules.dep": "kernel/drivers/net/dummy.ko.xz:\n",
    "sys/bus/event_source/devices/kprobe/type": "6\n",
    "sys/devices/system/cpu/possible": "0-5\n",
    "sys/devices/system/cpu/online": "0,2-3\n",
    "proc/modules": "tunnel 1 0 - Live 0x0\nbridge 1 0 - Live 0x0\nslow 1 1 - Loading 0x0\n",
    "sys/module/tunnel/initstate": "live\n",
    "sys/module/slow/initstate": "coming\n",
    "sys/module/inbuilt/uevent": "",
    "sys/kernel/debug/kprobes/blacklist": "0x1-0x2\tvfs_banned\n",
    "sys/kernel/tracing/available_filter_functions": "\n".join(name for name in SYMBOLS if name != "vfs_quiet"),
    "sys/kernel/tracing/available_events": "tcp:tcp_retransmit_skb\n",
    "sys/kernel/tracing/events/tcp/tcp_retransmit_skb/format": "ID: 7\nfield:u16 port; offset:8; size:2; signed:0;",
}


@functools.cache
def facts(machine="x86_64", changes=()):
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    for name, text in (*FILES.items(), *changes):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "sys/kernel/btf").symlink_to("/sys/kernel/btf")
    return Facts(root, machine)


def plan_of(machine="x86_64", changes=(), **probe):
    return plan(load_text(json.dumps({"probes": {"p": probe}}, ensure_ascii=False)).probes[0], facts(machine, changes))
