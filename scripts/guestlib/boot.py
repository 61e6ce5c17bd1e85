"""What a guest boots with: its initramfs, and QEMU's command line."""

from __future__ import annotations

import argparse
import os
import platform
import re
import shlex
import stat
from pathlib import Path

from guestlib.architectures import Architecture
from guestlib.host import SCRIPTS
from guestlib.kernels import Kernel
from guestlib.roots import fetch_busybox, fetch_root

BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
# QEMU forwards to the guest's own address. A relay on this port carries on to the guest's loopback.
RELAY_PORT = 1


def cpio(files: dict[str, bytes]) -> bytes:
    """A flat archive of executable files, in the "newc" format that the kernel unpacks."""
    archive = bytearray()
    for inode, (name, content) in enumerate([*files.items(), ("TRAILER!!!", b"")], start=1):
        fields = (inode, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode(), content):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)


def initramfs(kernel: Kernel, options: argparse.Namespace) -> bytes:
    """The guest's first files: those of guest.d, the modules that it needs to reach ours, and what it is to do."""
    architecture = options.arch
    settings = {
        "foreign_root": "" if architecture.is_native else fetch_root(architecture),
        "folder": os.getcwd(),
        "online_cpus": " ".join(map(str, options.online)),
        "kernel_tree": kernel.tree,
        "release": kernel.release,
        "with_systemd": "yes" if options.systemd else "",
        "forward_port": options.forward or "",
        "relay_port": RELAY_PORT,
    }
    environment = {"PATH": os.environ["PATH"], "HOME": "/root", "LANG": "C.UTF-8", "OUT": "/run/exchange/out"}
    environment["PERFBPFD_DISPOSABLE_HOST"] = "1"
    if not architecture.is_native:
        environment["PERFBPFD_FOREIGN_GUEST"] = "1"
    if "CI" in os.environ:
        environment["CI"] = os.environ["CI"]
    if options.host_compiler:
        environment["PERFBPFD_BCC_PYTHON"] = "/run/guest/host-bcc"
    assignments = [f"{name}={value}" for name, value in environment.items()]
    command = shlex.join(["/usr/bin/env", "-i", "-C", os.getcwd(), *assignments, *options.command])

    files = {path.name: path.read_bytes() for path in (SCRIPTS / "guest.d").iterdir()}
    files["busybox"] = fetch_busybox(architecture).read_bytes()
    files["command"] = os.fsencode(f"exec {command}\n")
    files["settings"] = os.fsencode("".join(f"{k}={shlex.quote(str(v))}\n" for k, v in settings.items()))
    modules = kernel.modules([*BOOT_MODULES, *(["virtio_net"] if options.forward else [])])
    return cpio(files | {f"{n:02}.ko": module for n, module in enumerate(modules)})


def kvm_is_usable(architecture: Architecture) -> bool:
    """Some virtual machines show /dev/kvm although their processor cannot nest guests."""
    if not architecture.is_native or not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    return platform.machine() != "x86_64" or bool({"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split()))


def clock_options(architecture: Architecture) -> str:
    """What lets a guest keep time by its CPUs' counters, which run at the rate of the host's.

    With several emulated CPUs the kernel would distrust them, and read a slow device for each time. Once it trusts
    them, nothing corrects the rate that it measures at boot, which a busy host can make many times too low.
    """
    if not architecture.is_native or architecture.machine != "x86_64":
        return ""
    # On x86, BogoMIPS are twice the counter's rate in MHz.
    bogomips = re.findall(r"^bogomips\s*: (\S+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    return f" tsc=reliable tsc_early_khz={round(float(bogomips) / 2 * 1000)}"


def qemu_command(kernel: Kernel, job: Path, options: argparse.Namespace) -> list[str]:
    """To be run in `job`, so that no path needs QEMU's escaping."""
    machine = options.arch
    if options.icount:
        processor = f"-accel tcg -icount shift=0,sleep=off -cpu {machine.emulated_cpu} -smp 1"
    elif kvm_is_usable(machine):
        processor = f"-accel kvm -cpu host -smp {options.cpus}"
    else:
        # One thread runs all of the guest's CPUs in turn. With a thread for each, QEMU 7.2 can run a stale
        # translation of code that the kernel has just patched, and the guest panics with "Oops: int3".
        processor = f"-accel tcg,thread=single -cpu {machine.emulated_cpu} -smp {options.cpus}"
    network = "-nic none"
    if options.forward:
        forward = f"hostfwd=tcp:127.0.0.1:{options.forward}-10.0.2.15:{RELAY_PORT}"
        network = f"-netdev user,id=net,restrict=on,ipv6=off,{forward} -device virtio-net-pci,netdev=net,romfile="
    # no_timer_check: on a busy host the kernel would take late ticks for a broken timer, and panic.
    boot = f"console={machine.console} quiet panic=-1 no_timer_check cryptomgr.notests mitigations=off"
    # norandmaps: QEMU keeps translated code by address, so each process would have its libraries translated anew.
    boot += " norandmaps"
    if options.online:
        boot += " maxcpus=1"
    if not options.icount:
        # Clearing memory is slow when it is emulated. A benchmark keeps the distribution's settings.
        boot += " init_on_alloc=0 transparent_hugepage=madvise nowatchdog"
        boot += clock_options(machine)
    return [
        *("setpriv", "--pdeathsig", "KILL", f"qemu-system-{machine.machine}"),
        *f"-machine {machine.board} {processor} -m 3G {network}".split(),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "file:console"),
        *("-virtfs", "local,mount_tag=root,path=/,readonly=on,security_model=none,multidevs=remap"),
        *("-virtfs", "local,mount_tag=exchange,path=exchange,security_model=none"),
        *("-kernel", str(kernel.folder / "image"), "-initrd", "initramfs"),
        *("-append", f"{boot} {options.append}"),
    ]
