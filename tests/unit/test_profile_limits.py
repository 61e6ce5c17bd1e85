"""Which hits `perfbpfd profile` takes for those of a process, a unit or a command."""

import os
import threading

import pytest

from perfbpfd.base.errors import ConfigError, HostError
from perfbpfd.outputs.cli import command_parser
from perfbpfd.outputs.cli.profile_probe import config_for

KERNEL = "--stacks", "kernel"


def probe(*arguments, cgroup=None):
    [spec] = config_for(command_parser("profile").parse_args(arguments), cgroup).probes
    return spec


def first_clauses(hook):
    """The first clause of the filter of each form that a hook can take."""
    return {" || ".join(map(str, each.filter[0])) for each in hook.alternatives or (hook,)}


def test_no_target_means_the_cpu_profile_of_the_host():
    assert probe() == probe("cpu_profile")
    assert first_clauses(probe(cgroup="/job").body) == {"cgroup == /job || cgroup ~ /job/*"}


def test_a_hit_belongs_to_the_probes_owner_whatever_its_labels():
    woken = probe("runqueue_wait", *KERNEL, "--by", "cpu", cgroup="/job")
    assert first_clauses(woken.body) == {"cgroup(args.p) == /job || cgroup(args.p) ~ /job/*"}
    accepted = probe("tcp_accept_wait", *KERNEL, "--unit", "api.service")
    assert first_clauses(accepted.until) == {"unit(args.sk) == api.service"}


def test_only_one_process_is_spared_the_breakpoints_of_the_others():
    assert probe("uprobe:libc:malloc", "--pid", str(os.getpid())).only.value == str(os.getpid())
    assert probe("uprobe:libc:malloc", "--unit", "api.service").only is None


@pytest.mark.parametrize(
    "arguments",
    [
        ("block_io_duration", "--unit", "api.service"),
        ("softirq_duration", "--unit", "api.service"),
        ("tcp_retransmits", "--pid", str(os.getpid())),
    ],
)
def test_hits_with_no_such_owner_are_refused(arguments):
    with pytest.raises(ConfigError, match=r"(?s)cannot be limited.*--filter"):
        probe(*arguments, *KERNEL)


def test_a_thread_is_no_process():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        with pytest.raises(HostError, match="there is no process"):
            probe("--pid", str(thread.native_id))
    finally:
        done.set()
        thread.join()


def test_a_unit_needs_its_whole_name():
    with pytest.raises(ConfigError, match=r"api\.service"):
        probe("--unit", "api")
