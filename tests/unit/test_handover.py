"""What the daemon opens for its children, and what it does when the reader of binaries ends."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from perfbpfd.base.children.process import python_command
from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host import binaries, maps
from perfbpfd.host.elf import client
from perfbpfd.host.elf.answers import Needs
from perfbpfd.host.elf.fatal_files import FatalFiles
from perfbpfd.host.elf.handover import WantsDebugFiles
from perfbpfd.host.maps import Mapping
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.reading.stacks import lookups
from perfbpfd.reading.stacks.messages import WantsMappedFile, WantsMaps, WantsPerfMap
from tests.support.daemon import wait_for
from tests.support.unwinding import look_up
from tests.support.workloads import build

NO_PROCESS = 1 << 30


@pytest.fixture
def program(tmp_path):
    [copy] = binaries.distinct([str(shutil.copy(build("target"), tmp_path / "program"))], ())
    return copy


@pytest.fixture
def read(program, monkeypatch):
    """Finds a function with a new Reader. Its first children run these statements in place of reading a file."""

    def find(*faults):
        left = list(faults)

        def command(statements):
            prelude = "import ctypes, os, signal; from perfbpfd.host.elf import server"
            return python_command(
                f"{prelude}; server.Binary = lambda *_: {left.pop(0)}; {statements}" if left else statements
            )

        monkeypatch.setattr(client, "python_command", command)
        reader = client.Reader(MACHINE)
        try:
            return [each.name for each in client.Binary(reader, program).functions("call", Needs(), 9).found]
        finally:
            reader.close()

    return find


# A confined child cannot signal itself, but a timer can.
CRASH, STALL = "ctypes.string_at(8)", "(signal.setitimer(signal.ITIMER_REAL, 0.01), os.read(0, 1))"
SPIN, SWELL = "(signal.setitimer(signal.ITIMER_PROF, 0.01), sum(range(1 << 60)))", "bytearray(2 << 30)"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
def test_a_reader_that_is_killed_or_stopped_is_replaced(program, monkeypatch, how):
    reader = client.Reader(MACHINE)
    binary = client.Binary(reader, program)
    assert binary.function_names("call") == ["call"]
    monkeypatch.setattr(reader._child, "_most_idle_seconds", 0.5)
    reader._child.process.send_signal(how)
    assert binary.function_names("main") == ["main"]
    reader.close()


def test_readers_that_stall_say_nothing_about_the_file(read):
    with pytest.raises(ProbeError, match="ran out of time") as raised:
        read(STALL, STALL)
    assert raised.value.reason.leaves_hooks_valid
    assert read() == ["call"]


@pytest.mark.parametrize("faults", [(CRASH, CRASH), (SPIN,)], ids=["crash", "spin"])
def test_a_fatal_file_is_named_and_not_read_again(read, program, caplog, faults):
    for each in (faults, ()):
        with pytest.raises(ProbeError) as raised:
            read(*each)
        assert raised.value.reason is Reason.UNREADABLE
    assert caplog.text.count(f"while reading {program.path}") == 1


@pytest.mark.parametrize("fault", [CRASH, SPIN, SWELL], ids=["crash", "spin", "swell"])
def test_a_file_that_was_read_before_is_never_blamed(read, fault):
    assert read() == ["call"]
    with pytest.raises(ProbeError) as raised:
        read(fault, fault)
    assert raised.value.reason.leaves_hooks_valid
    assert read() == ["call"]


def test_a_glob_that_turns_out_to_need_the_disassembler_gets_it(program):
    subprocess.run(["objcopy", "--redefine-sym", "call=odd*name", program.path], check=True)
    [renamed] = binaries.distinct([program.path], ())
    reader = client.Reader(MACHINE)
    assert len(client.Binary(reader, renamed).functions("odd*name", Needs(), 9).found) == 1
    assert reader._with_disassembler
    reader.close()


CONFINED = """
import mmap, os, resource, socket, sys
from perfbpfd.host.elf import limits

# As under the unit, where the child cannot change its user.
os.setuid = os.setgid = lambda _: None
limits.confine_this_process()
attempts = {
    "read": lambda: open(sys.argv[1]),
    "run": lambda: os.execv(sys.argv[1], ["program"]),
    "connect": lambda: socket.socket(socket.AF_UNIX),
    "signal": lambda: os.kill(os.getppid(), 0),
    "fork": lambda: os.fork() or os._exit(0),
    "allocate": lambda: bytearray(limits.MOST_BYTES),
}
for name, attempt in attempts.items():
    try:
        attempt()
    except (OSError, MemoryError):
        print(name)
before, rings = limits.bytes_in_use(), mmap.mmap(-1, 2 * limits.MOST_BYTES)
for megabyte in range(32):
    rings.write(bytes(1 << 20))
with_rings, own = limits.bytes_in_use(), b"x" * (32 << 20)
print(round((with_rings - before) / len(own)), round((limits.bytes_in_use() - before) / len(own)))
"""


def test_a_confined_child_reaches_nothing_and_shared_memory_is_not_held_against_it(program):
    printed = subprocess.check_output([sys.executable, "-c", CONFINED, program.path], text=True)
    assert printed.split() == ["read", "run", "connect", "signal", "fork", "allocate", "0", "1"]


def is_given(file):
    if file:
        os.close(file.fd)
    return file is not None


def test_a_child_gets_only_binaries(program, tmp_path):
    whole = build("target").read_bytes()
    (tmp_path / "text").write_text("secret" * 99)
    (tmp_path / "core").write_bytes(whole[:16] + b"\4" + whole[17:])
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for path in tmp_path.iterdir():
        mapping = Mapping(0, 1, 0, (0, 0), path.stat().st_ino, str(path), 1 << 62)
        is_binary = path.name == "program"
        assert is_given(look_up(WantsMappedFile(mapping, (NO_PROCESS,))).file) == is_binary
        assert list(map(is_given, look_up(WantsDebugFiles(program, "", path.name)).files)) == [True] * is_binary
    assert look_up(WantsDebugFiles(program, f"/../../../../..{tmp_path}/x", "folder/../program")).files == ()
    assert look_up(WantsMappedFile(mapping._replace(path="/\0"), (NO_PROCESS,))) is None


def test_a_perf_map_is_never_a_link_or_a_pipe(program):
    path, wanted = f"/tmp/perf-{os.getpid()}.map", WantsPerfMap(os.getpid(), 0)
    given = []
    for make in (
        lambda: shutil.copy(program.path, path),
        lambda: os.symlink(program.path, path),
        lambda: os.mkfifo(path),
    ):
        make()
        try:
            given.append(is_given(look_up(wanted).file))
        finally:
            os.unlink(path)
    assert given == [True, False, False]


def test_a_lookup_that_hangs_holds_up_no_other(monkeypatch, caplog):
    is_released, code_lines = threading.Event(), maps.code_lines
    monkeypatch.setattr(
        maps, "code_lines", lambda pid: code_lines(pid) if pid != NO_PROCESS or is_released.wait() else []
    )
    finder = lookups.Lookups(FatalFiles("the unwinder"))

    def find(pid):
        with finder.answer(WantsMaps(pid)) as found:
            return found.what

    with monkeypatch.context() as briefly:
        briefly.setattr(lookups, "_PATIENCE", 0.05)
        assert [find(NO_PROCESS), find(NO_PROCESS)] == [None, None]
    assert caplog.text.count(f"process {NO_PROCESS} hangs") == 1
    assert b"[vdso]" in find(os.getpid()).lines[os.getpid()]
    is_released.set()
    wait_for(lambda: find(NO_PROCESS) is not None)
    finder.close()


def test_lines_of_maps_are_parsed_whatever_their_paths_hold():
    numbers = random.Random(23)
    for _ in range(300):
        start, size, offset, inode = (numbers.getrandbits(numbers.randrange(1, 48)) for _ in range(4))
        path = b"/" + bytes(numbers.choices(b"ab (d)-:\r\t\\\xff0", k=numbers.randrange(30)))
        path, suffix = numbers.choice([(path, b""), (path, b" (deleted)"), (b"", b"")])
        line = b"%08x-%08x r-xp %08x 103:0a %d    %s%s" % (start, start + size, offset, inode, path, suffix)
        expected = Mapping(start, start + size, offset, (0x103, 10), inode, os.fsdecode(path), 7)
        assert maps.parse(line + b"\n" + line, 7) == [expected] * 2
