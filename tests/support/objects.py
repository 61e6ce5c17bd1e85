"""BPF objects, built with the distribution's clang. They are built once and kept, since clang is slow in a guest."""

import hashlib
import shutil
import subprocess

from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import ROOT

SOURCES = {
    path.name.removesuffix(".bpf.c"): path
    for folder in ("examples", "tests/objects")
    for path in sorted((ROOT / folder).glob("*.bpf.c"))
}
TARGET_ARCH = {"x86_64": "x86", "aarch64": "arm64"}[MACHINE]


def compile_object(source, output, *options):
    headers = [f"-I/usr/include/{MACHINE}-linux-gnu", f"-I{ROOT}/tests/objects", f"-D__TARGET_ARCH_{TARGET_ARCH}"]
    command = ["clang", "-g", "-O2", "-target", "bpf", "-Wall", "-Werror", *headers, *options]
    subprocess.run([*command, "-c", source, "-o", output], check=True)
    return output


def build_object(name):
    """The path of NAME.bpf.o, from the source in examples/ or tests/objects/."""
    inputs = SOURCES[name].read_bytes() + (ROOT / "tests/objects/common.h").read_bytes()
    built = ROOT / "build" / "objects" / MACHINE / hashlib.sha256(inputs).hexdigest()[:12] / f"{name}.bpf.o"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        compile_object(SOURCES[name], built.with_suffix(".partial")).replace(built)
    return built


def object_from(folder, name, text, *options):
    """Compiles this text, after tests/objects/common.h. Its first line is line 1 of NAME.bpf.c."""
    source = folder / f"{name}.bpf.c"
    source.write_text(text)
    return compile_object(source, folder / f"{name}.bpf.o", "-include", "common.h", *options)


def copy_examples(folder):
    """Puts the examples into a folder, with their objects."""
    shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    for source in (ROOT / "examples").glob("*.bpf.c"):
        shutil.copy(build_object(source.name.removesuffix(".bpf.c")), folder)


if __name__ == "__main__":
    for name in SOURCES:
        build_object(name)
