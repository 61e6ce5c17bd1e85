"""A fact that cannot be read just now must never pass for one that is absent."""

import contextlib
import os
import resource
import subprocess
import sys

import pytest

from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.facts import Facts
from perfbpfd.host.libbpf import libbpf
from perfbpfd.reading.readers.names import HostNames

unprivileged = pytest.mark.skipif(os.geteuid() == 0, reason="root may read every file")


@contextlib.contextmanager
def no_free_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


NAMES = HostNames(Clock())
INTERPRETER = Facts().copies(sys.executable)[0]
QUESTIONS = {
    "symbols": lambda facts: any(facts.symbols.functions("vfs_read")),
    "btf": lambda facts: facts.btf(),
    "cpus": lambda facts: facts.cpu_count,
    "sysctl": lambda facts: facts.read("proc/sys/kernel/osrelease"),
    "btf_modules": lambda facts: facts.btf_modules is not None,
    "copies": lambda facts: facts.copies(sys.executable),
    "binary": lambda facts: facts.binary(INTERPRETER).function_names("*"),
    "kallsyms": lambda _: NAMES.read_kallsyms(),
}


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_a_lack_of_descriptors_is_reported_and_not_remembered(question):
    libbpf()
    facts = Facts()
    with pytest.raises(ProbeError) as caught, no_free_descriptors():
        question(facts)
    assert caught.value.reason == Reason.RESOURCES
    assert "EMFILE" in caught.value.message and "LimitNOFILE" in caught.value.hints[0]
    assert question(facts)
    facts.close_binaries()


def test_btf_that_does_not_fit_in_memory_is_not_called_missing():
    script = """if True:
        import resource
        from perfbpfd.base.errors import ProbeError
        from perfbpfd.host.facts import Facts
        from perfbpfd.host.libbpf import libbpf
        libbpf()
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 20), resource.RLIM_INFINITY))
        try:
            Facts().btf()
        except ProbeError as error:
            print(error.reason, error.message)
    """
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.startswith("resources cannot read /sys/kernel/btf/vmlinux") and "ENOMEM" in said


def test_an_input_error_is_reported(tmp_path):
    (tmp_path / "proc").mkdir()
    # Nothing is mapped at address 0, so reading this file from its start gives EIO.
    (tmp_path / "proc/kallsyms").symlink_to("/proc/self/mem")
    with pytest.raises(ProbeError, match="EIO") as caught:
        _ = Facts(tmp_path).symbols
    assert caught.value.reason == Reason.RESOURCES


@unprivileged
def test_only_files_that_are_normally_public_may_not_be_refused(tmp_path):
    for name in ("proc/kallsyms", "sys/kernel/btf/vmlinux", "sys/kernel/debug/kprobes/blacklist"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0)
    facts = Facts(tmp_path)
    assert facts.blacklist == frozenset()
    for question in (QUESTIONS["symbols"], QUESTIONS["btf"]):
        with pytest.raises(ProbeError) as caught:
            question(facts)
        assert caught.value.reason == Reason.PERMISSION


def test_what_does_not_exist_is_simply_absent(tmp_path):
    facts = Facts(tmp_path)
    assert not any(facts.symbols.functions("*"))
    assert (facts.btf(), facts.tracefs, facts.btf_modules, facts.loaded_modules) == (None, None, [], {})
