"""`perfbpfd profile` limited to a command, with probes in the kernel, while another process does the same work."""

import subprocess
from pathlib import Path

import pytest

from tests.support.counts import Between
from tests.support.daemon import cli
from tests.support.profiles import among, parse_folded
from tests.support.workloads import build

pytestmark = pytest.mark.one_kernel(1)


@pytest.fixture(autouse=True)
def bystander():
    steps = ["short", "1", "faults", "160", "asks", "1", "spins", "10"] * 5000
    with subprocess.Popen([build("paths"), *steps], stdout=subprocess.DEVNULL) as process:
        yield
        assert process.poll() is None
        process.kill()
    assert list(Path("/sys/fs/cgroup").rglob("perfbpfd-profile-*")) == []


@pytest.fixture
def profile(tmp_path):
    """Gives the stacks of a run, and the numbers that its command has printed."""

    def take(*arguments):
        done = cli("profile", "-o", tmp_path / "out.folded", *arguments)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        return parse_folded((tmp_path / "out.folded").read_text()), list(map(int, done.stdout.split()))

    return take


def test_the_system_calls_are_those_that_strace_sees_after_the_exec(profile, tmp_path):
    command = build("paths"), "asks", "5"
    subprocess.run(["strace", "-qq", "-o", tmp_path / "calls", *command], check=True, capture_output=True)
    first, *calls = (tmp_path / "calls").read_text().splitlines()
    stacks, _ = profile("rawtracepoint:sys_enter", "--stacks", "kernel", "--", *command)
    assert first.startswith("execve") and sum(stacks.values()) == len(calls)


@pytest.mark.long
@pytest.mark.parametrize("probe", ["off_cpu", "slow_syscalls"])
def test_a_wait_is_the_commands_own(profile, probe):
    stacks, [slept, *_] = profile(probe, "--", build("paths"), "long", 3)
    assert among(stacks, "short_sleeper", "long_sleeper") == {"long_sleeper": Between(0.9 * 180e6, slept)}
    assert among(stacks, "ptrace_stop") == {}


@pytest.mark.long
def test_page_faults_are_the_commands_own(profile):
    stacks, _ = profile("page_fault_profile", "--", build("paths"), "faults", 3200)
    assert among(stacks, "faults")["faults"] == Between(3200 - 64, 3200 + 64)


@pytest.mark.long
def test_a_wait_for_a_cpu_is_that_of_the_woken_task_and_not_of_its_waker(profile):
    """A timer's interrupt wakes the sleeper, so no task of the command is running then."""
    stacks, _ = profile("runqueue_wait", "--stacks", "kernel", "--", build("paths"), "long", 10)
    assert among(stacks, "hrtimer_wakeup").keys() == {"hrtimer_wakeup"}


@pytest.mark.long
def test_no_target_means_the_commands_time_on_a_cpu(profile):
    stacks, _ = profile("--", build("paths"), "spins", 3000)
    assert sum(stacks.values()) == Between(0.6 * 19 * 3, 1.3 * 19 * 3)
