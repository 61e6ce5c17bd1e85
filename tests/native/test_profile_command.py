"""`perfbpfd profile` with a COMMAND, `--pid` or `--unit`. tests/guest has the same for probes in the kernel."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from perfbpfd.host.facts import Facts
from perfbpfd.host.program_news import ONLY_CGROUP
from tests.support.daemon import PATIENCE, PERFBPFD, cli, wait_for
from tests.support.profiles import among, parse_folded
from tests.support.workloads import build


@pytest.fixture
def paths(tmp_path):
    return shutil.copy(build("paths"), tmp_path)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.folded"


@pytest.fixture(autouse=True)
def no_cgroup_is_left(own_cgroup):
    yield
    assert list(own_cgroup.glob("perfbpfd-*")) == []


@pytest.fixture
def bystander(paths, tmp_path):
    """Shell text that has a process outside the command call leaf(), and waits until it has."""
    for name in ("go", "done"):
        os.mkfifo(tmp_path / name)
    script = f"read line < {tmp_path}/go; {paths} sorting 50; echo > {tmp_path}/done"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.DEVNULL) as process:
        yield f"echo > {tmp_path}/go; read line < {tmp_path}/done"
        process.kill()


def callers(output):
    return among(parse_folded(output.read_text()), "direct", "sorting", "[lost]")


def test_a_command_counts_with_its_children_and_orphans_and_nothing_else(paths, output, bystander):
    script = f"{paths} direct 5; {bystander}; (setsid {paths} direct 7 &) | cat; exit 3"
    done = cli("profile", f"uprobe:{paths}:leaf", "-o", output, "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (0, "5\n7\n") and "sh ended with status 3" in done.stderr
    assert callers(output) == {"direct": 12}


def test_with_all_a_command_only_sets_the_time(paths, output, bystander):
    cli("profile", f"uprobe:{paths}:leaf", "--all", "-o", output, "--", "sh", "-c", f"{paths} direct 5; {bystander}")
    assert callers(output).keys() == {"direct", "sorting"}


def test_the_first_instruction_counts(paths, output):
    done = cli("profile", f"uprobe:{paths}:_start", "-o", output, "--", paths)
    assert "a weight of 1," in done.stderr


def test_a_unit_counts_with_processes_that_live_for_a_moment(paths, output, bystander, own_slice):
    unit = Path(Facts().cgroup_root, own_slice, f"api{os.getpid()}.service")
    with contextlib.ExitStack() as stack:
        for folder in (unit.parent, unit):
            folder.mkdir()
            stack.callback(folder.rmdir)
        script = f"{bystander}; echo 0 > {unit}/cgroup.procs; {paths} direct 4; {paths} direct 2"
        done = cli("profile", f"uprobe:{paths}:leaf", "--unit", unit.name, "-o", output, "--", "sh", "-c", script)
    assert "a weight of 6," in done.stderr and f"no process is in {unit.name} now" in done.stderr


def test_a_command_finds_all_as_it_would_without_perfbpfd(paths, output):
    script = "env; ulimit -Sn; ls /proc/$$/fd; tty; exec grep -E '^(Sig(Ign|Blk)|TracerPid)' /proc/self/status"
    # It has no locale, which makes Python add one to its own.
    environment = {name: os.environ[name] for name in ("PATH", "CACHE_DIRECTORY", ONLY_CGROUP)}
    profile = [*PERFBPFD, "profile", f"uprobe:{paths}:leaf", "-o", output, "--"]
    terminal = pty.openpty()
    seen = [
        subprocess.check_output(
            ["prlimit", "--nofile=500:", *prefix, "sh", "-c", script],
            stdin=terminal[1],
            env=environment,
            timeout=PATIENCE,
        )
        for prefix in ([], profile)
    ]
    for descriptor in terminal:
        os.close(descriptor)
    assert seen[0] == seen[1]


# perfbpfd, but it stands still just after it has let its command go.
HELD_UP = """
import runpy, time
from perfbpfd.kernel import ptrace
detach = ptrace.detach
ptrace.detach = lambda pid: (detach(pid), time.sleep(600))
runpy.run_module("perfbpfd", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("program", "number"),
    [(PERFBPFD, signal.SIGINT), (PERFBPFD, signal.SIGHUP), ([sys.executable, "-c", HELD_UP], signal.SIGINT)],
    ids=["interrupt", "hangup", "as it starts"],
)
def test_a_signal_ends_the_command_and_its_children_and_keeps_the_profile(paths, output, program, number):
    script = f"{paths} direct 5; sleep 600 & echo started; wait"
    command = [*program, "profile", f"uprobe:{paths}:leaf", "-o", output, "--", "sh", "-c", script]
    # The tests may run in a background job or under nohup, which ignore these signals.
    with subprocess.Popen(["env", "--default-signal", *command], stdout=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline(), process.stdout.readline()] == ["5\n", "started\n"]
        process.send_signal(number)
        # The output ends only when the last child has.
        process.communicate(timeout=PATIENCE)
    assert (process.returncode, callers(output)) == (0, {"direct": 5})


def test_what_outlives_the_command_goes_on_where_it_would_have_been(paths, output, own_cgroup):
    abandoned = own_cgroup / "perfbpfd-profile-4194305"
    abandoned.mkdir()
    script = "sleep 600 >/dev/null 2>&1 & echo $!"
    pid = int(cli("profile", f"uprobe:{paths}:leaf", "-o", output, "--", "sh", "-c", script).stdout)
    members = (own_cgroup / "cgroup.procs").read_text().split()
    os.kill(pid, signal.SIGKILL)
    assert str(pid) in members
    wait_for(lambda: str(pid) not in (own_cgroup / "cgroup.procs").read_text().split())


def test_a_command_that_cannot_run_is_an_error(paths, output, tmp_path):
    (tmp_path / "script").write_text("#!/no/such/interpreter\n")
    (tmp_path / "script").chmod(0o755)
    done = cli("profile", f"uprobe:{paths}:leaf", "-o", output, "--", tmp_path / "script")
    assert done.returncode == 1 and "script: No such file" in done.stderr and not output.exists()


@pytest.mark.parametrize("form", ["{leave}; exec {paths} direct 5", "({leave}; {paths} direct 5 spins 800); true"])
def test_a_command_that_leaves_its_cgroup_gets_no_profile(paths, output, own_cgroup, form):
    script = form.format(leave=f"echo 0 > {own_cgroup}/cgroup.procs", paths=paths)
    done = cli("profile", f"uprobe:{paths}:leaf", "-o", output, "--", "sh", "-c", script)
    assert done.returncode == 1 and "moved to another cgroup" in done.stderr and not output.exists()


def test_a_command_does_not_run_if_its_probe_fails(paths, tmp_path):
    done = cli("profile", f"uprobe:{paths}:no_such_function", "--", "touch", tmp_path / "ran")
    assert done.returncode == 1 and not (tmp_path / "ran").exists()


def test_a_probe_of_the_daemons_is_limited_only_through_its_file(start, paths, output, bystander, tmp_path):
    daemon = start(f"leaves: {{uprobe: '{paths}:leaf', profile: user}}")
    refused = cli("profile", "leaves", "--control", daemon.control, "--", paths, "direct", 1)
    assert (refused.returncode, refused.stdout) == (2, "") and "--config" in refused.stderr
    script = f"{paths} direct 5; {bystander}"
    cli("profile", "leaves", "--config", daemon.config, "-o", output, "--", "sh", "-c", script)
    assert callers(output) == {"direct": 5}
    cli("profile", "leaves", "--control", daemon.control, "--all", "-o", output, "--", paths, "direct", 2)
    assert callers(output) == {"direct": 2}
