"""The bpf(2) system call: maps, programs and links."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import re
from collections.abc import Iterator
from ctypes import addressof, sizeof
from dataclasses import field
from typing import BinaryIO, TypeVar

from perfbpfd.base.frozen import frozen
from perfbpfd.kernel import bpf_structs as structs
from perfbpfd.kernel.instructions import INSTRUCTION_SIZE
from perfbpfd.kernel.structs import KernelStruct, u32
from perfbpfd.kernel.syscalls import Handle, syscall

# enum bpf_map_type
MAP_HASH = 1
MAP_ARRAY = 2
MAP_PROG_ARRAY = 3
MAP_PERF_EVENT_ARRAY = 4
MAP_PERCPU_HASH = 5
MAP_PERCPU_ARRAY = 6
MAP_STACK_TRACE = 7
MAP_LRU_HASH = 9
MAP_LRU_PERCPU_HASH = 10
MAP_ARRAY_OF_MAPS = 12
MAP_HASH_OF_MAPS = 13
MAP_STRUCT_OPS = 26
MAP_RINGBUF = 27
MAP_CGRP_STORAGE = 32
PER_CPU_MAPS = (MAP_PERCPU_HASH, MAP_PERCPU_ARRAY, MAP_LRU_PERCPU_HASH)
ARRAYS = (MAP_ARRAY, MAP_PERCPU_ARRAY)
HASHES_AND_ARRAYS = (MAP_HASH, MAP_ARRAY, MAP_LRU_HASH, *PER_CPU_MAPS)
HASHES = tuple(each for each in HASHES_AND_ARRAYS if each not in ARRAYS)
OUTPUTS = (MAP_PERF_EVENT_ARRAY, MAP_RINGBUF)

# The flags of a hash map that takes memory as keys come, of a map that programs may only read, and of an array
# that can be mapped into memory.
F_NO_PREALLOC = 0x1
F_RDONLY_PROG = 0x80
F_MMAPABLE = 0x400
# The flags of a program that may sleep, and of one that takes packets in several pieces.
F_SLEEPABLE = 0x10
F_XDP_HAS_FRAGS = 0x20

# enum bpf_prog_type
PROG_SOCKET_FILTER = 1
PROG_KPROBE = 2
PROG_SCHED_CLS = 3
PROG_TRACEPOINT = 5
PROG_XDP = 6
PROG_PERF_EVENT = 7
PROG_RAW_TRACEPOINT = 17
PROG_TRACING = 26
PROG_LSM = 29

# enum bpf_attach_type
TRACE_RAW_TP = 23
TRACE_FENTRY = 24
TRACE_FEXIT = 25
LSM_MAC = 27
TRACE_ITER = 28
XDP = 37
TRACE_KPROBE_MULTI = 42
TCX_INGRESS = 46
TCX_EGRESS = 47
TRACE_UPROBE_MULTI = 48

# enum bpf_link_type
LINK_TYPE_KPROBE_MULTI = 8
LINK_TYPE_UPROBE_MULTI = 12

# enum bpf_task_fd_type
FD_TYPE_UPROBE = 4
FD_TYPE_URETPROBE = 5

# enum bpf_stats_type
STATS_RUN_TIME = 0

# enum bpf_cmd
CMD_MAP_CREATE = 0
CMD_MAP_LOOKUP_ELEM = 1
CMD_MAP_UPDATE_ELEM = 2
CMD_MAP_DELETE_ELEM = 3
CMD_MAP_GET_NEXT_KEY = 4
CMD_PROG_LOAD = 5
CMD_PROG_TEST_RUN = 10
CMD_PROG_GET_NEXT_ID = 11
CMD_MAP_GET_NEXT_ID = 12
CMD_PROG_GET_FD_BY_ID = 13
CMD_MAP_GET_FD_BY_ID = 14
CMD_OBJ_GET_INFO_BY_FD = 15
CMD_RAW_TRACEPOINT_OPEN = 17
CMD_BTF_LOAD = 18
CMD_BTF_GET_FD_BY_ID = 19
CMD_TASK_FD_QUERY = 20
CMD_MAP_FREEZE = 22
CMD_BTF_GET_NEXT_ID = 23
CMD_MAP_LOOKUP_BATCH = 24
CMD_LINK_CREATE = 28
CMD_ENABLE_STATS = 32
CMD_ITER_CREATE = 33

_NEXT_ID_COMMANDS = {"program": CMD_PROG_GET_NEXT_ID, "map": CMD_MAP_GET_NEXT_ID, "btf": CMD_BTF_GET_NEXT_ID}
_OPEN_BY_ID_COMMANDS = {"program": CMD_PROG_GET_FD_BY_ID, "map": CMD_MAP_GET_FD_BY_ID, "btf": CMD_BTF_GET_FD_BY_ID}
# What the kernel answers when it is asked about a descriptor that is no BPF object.
_NOT_A_BPF_OBJECT = (errno.EINVAL, errno.EBADF, errno.EBADFD)

_VERIFIER_LOG_SIZE = 1 << 24
_LOAD_ATTEMPTS = 5
_MODULE_NAME_SIZE = 64
_BATCH_BYTES = 1 << 15
# A batch must have room for all the keys of one bucket of a hash map.
_LARGEST_BUCKET = 32
_ONE_UNLESS_ZERO = bytes([0] + [1] * 255)

Buffer = ctypes.Array[ctypes.c_char]
Info = TypeVar("Info", bound=KernelStruct)


def buffer(content: bytes | int) -> Buffer:
    """Memory for the kernel to read or fill. Keep it in a variable for as long as its address is in use."""
    return ctypes.create_string_buffer(content)


def _bpf(command: int, attr: KernelStruct) -> int:
    """Make the system call. The kernel may write results into `attr`."""
    return syscall("bpf", command, addressof(attr), sizeof(attr))


def _object_name(name: str) -> bytes:
    """The name of a map or a program, changed and cut to what the kernel accepts."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[: structs.OBJ_NAME_LEN - 1].encode()


def fill_info(handle: Handle, info: Info) -> Info:
    """Have the kernel fill in an object's info struct, and return it. Fields that this kernel lacks stay 0."""
    _bpf(CMD_OBJ_GET_INFO_BY_FD, structs.GetInfoAttr(bpf_fd=handle.fd, info_len=sizeof(info), info=addressof(info)))
    return info


def nonzero_values(values: bytes, size: int) -> Iterator[int]:
    """The positions of those that are not all zeros, among values of one size that lie end to end."""
    flags, position = values.translate(_ONE_UNLESS_ZERO), -1
    while (offset := flags.find(1, (position + 1) * size)) >= 0:
        position = offset // size
        yield position


@frozen
class MapSpec:
    """The shape of a map."""

    name: str
    type: int
    key_size: int
    value_size: int
    entries: int
    flags: int = 0
    # A hash of what it begins with, if that is not zeros. Programs that expect other constants cannot share it.
    beginning: str = ""
    # A map that is created for this one's sake, such as the model of the maps in a map of maps.
    companion: MapSpec | None = field(default=None, compare=False)


class Map:
    """An open map. `value_size` is what a lookup returns: for a per-CPU map, a padded value for each possible CPU.

    Its calls on entries make the kernel skip probes meanwhile, so a running probe's go through host/quiet_maps.py.
    """

    def __init__(self, spec: MapSpec, handle: Handle, cpus: int) -> None:
        self.spec = spec
        self.handle = handle
        self._padded_size = (spec.value_size + 7) // 8 * 8
        self.value_size = self._padded_size * cpus if spec.type in PER_CPU_MAPS else spec.value_size

    @classmethod
    def create(cls, spec: MapSpec, cpus: int, **further: int) -> Map:
        """`further` are other fields of MapCreateAttr."""
        attr = structs.MapCreateAttr(
            map_type=spec.type,
            key_size=spec.key_size,
            value_size=spec.value_size,
            max_entries=spec.entries,
            map_flags=spec.flags,
            map_name=_object_name(spec.name),
            **further,
        )
        return cls(spec, Handle(_bpf(CMD_MAP_CREATE, attr)), cpus)

    @property
    def id(self) -> int:
        """The kernel's id of the map, which is the same through every descriptor for it."""
        return int(fill_info(self.handle, structs.MapInfo()).id)

    def fits(self) -> bool:
        """Whether the descriptor really is a map of the spec's shape. Raises OSError if the kernel cannot tell."""
        try:
            info = fill_info(self.handle, structs.MapInfo())
        except OSError as error:
            if error.errno in _NOT_A_BPF_OBJECT:
                return False
            raise
        shape = (info.type, info.key_size, info.value_size, info.max_entries)
        return shape == (self.spec.type, self.spec.key_size, self.spec.value_size, self.spec.entries)

    def _element_command(self, command: int, key: bytes, value: Buffer | None = None) -> None:
        key_buffer = buffer(key)
        value_address = 0 if value is None else addressof(value)
        _bpf(command, structs.MapElementAttr(map_fd=self.handle.fd, key=addressof(key_buffer), value=value_address))

    def lookup(self, key: bytes) -> bytes | None:
        """The key's value, or None if the map has no such key."""
        value = buffer(self.value_size)
        try:
            self._element_command(CMD_MAP_LOOKUP_ELEM, key, value)
        except FileNotFoundError:
            return None
        return value.raw

    def update(self, key: bytes, value: bytes) -> None:
        self._element_command(CMD_MAP_UPDATE_ELEM, key, buffer(value))

    def freeze(self) -> None:
        """Let no process change it any more. The verifier then takes what programs may only read for constants."""
        _bpf(CMD_MAP_FREEZE, structs.MapElementAttr(map_fd=self.handle.fd))

    def of_each_cpu(self, value: bytes) -> list[bytes]:
        """The value that each possible CPU has in the result of a lookup, or the only one."""
        return [value[start : start + self.spec.value_size] for start in range(0, len(value), self._padded_size)]

    def put_event(self, cpu: int, event: Handle) -> None:
        """Make an event a CPU's, in a perf event array."""
        # With a fresh time slice, the kernel is unlikely to take the CPU away during the update.
        os.sched_yield()
        self.update(cpu.to_bytes(4, "little"), event.fd.to_bytes(4, "little"))

    def delete(self, key: bytes) -> bool:
        """Remove a key. Returns whether the map had it."""
        try:
            self._element_command(CMD_MAP_DELETE_ELEM, key)
        except FileNotFoundError:
            return False
        return True

    def is_empty(self) -> bool:
        """Whether it has no key."""
        # The kernel writes the first key to where other commands have their value.
        first_key = buffer(self.spec.key_size)
        try:
            _bpf(CMD_MAP_GET_NEXT_KEY, structs.MapElementAttr(map_fd=self.handle.fd, value=addressof(first_key)))
        except FileNotFoundError:
            return True
        return False

    def items(self, skip_unused: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """All keys with their values. Batches go bucket by bucket, so the walk ends even while keys come and go.

        `skip_unused` leaves out the entries of an array that are all zeros, at next to no cost for each.
        """
        key_size, value_size = self.spec.key_size, self.value_size
        batch_size = min(self.spec.entries, max(_BATCH_BYTES // (key_size + value_size), _LARGEST_BUCKET))
        keys, values = buffer(key_size * batch_size), buffer(value_size * batch_size)
        cursor = buffer(max(key_size, 8))
        attr = structs.MapBatchAttr(
            map_fd=self.handle.fd, out_batch=addressof(cursor), keys=addressof(keys), values=addressof(values)
        )
        is_last_batch = False
        while not is_last_batch:
            attr.count = batch_size
            try:
                _bpf(CMD_MAP_LOOKUP_BATCH, attr)
            except FileNotFoundError:  # The end of the map. This batch may still have entries.
                is_last_batch = True
            attr.in_batch = addressof(cursor)
            raw_keys = ctypes.string_at(keys, attr.count * key_size)
            raw_values = ctypes.string_at(values, attr.count * value_size)
            for n in nonzero_values(raw_values, value_size) if skip_unused else range(attr.count):
                yield (
                    raw_keys[n * key_size : (n + 1) * key_size],
                    raw_values[n * value_size : (n + 1) * value_size],
                )

    def mmap(self) -> mmap.mmap:
        """The values of an array with F_MMAPABLE, as memory that is shared with its programs."""
        return mmap.mmap(self.handle.fd, self.value_size * self.spec.entries)

    @contextlib.contextmanager
    def words(self) -> Iterator[memoryview]:
        """The same memory as 64-bit words, until the context ends."""
        with self.mmap() as memory, memoryview(memory).cast("Q") as words:
            yield words


def _described(handle: Handle, field: str) -> str:
    """One field of the kernel's description of a descriptor, or nothing if it has no such field."""
    with open(f"/proc/self/fdinfo/{handle.fd}") as info:
        found = re.search(rf"^{field}:\s*(\w+)", info.read(), re.MULTILINE)
    return found[1] if found else ""


def charged_memory(handle: Handle) -> int:
    """The bytes that the kernel says a map takes."""
    return int(_described(handle, "memlock") or 0)


def is_raw_tracepoint_link(handle: Handle) -> bool:
    return _described(handle, "link_type") == "raw_tracepoint"


class VerifierError(OSError):
    """The kernel refused a program. `log` is all that the verifier said."""

    log = ""


def load_program(type_: int, code: bytes, name: str, licence: bytes = b"GPL", **further: int) -> Handle:
    """Load a program, or raise VerifierError. `further` are other fields of ProgLoadAttr."""
    instructions, license_name = buffer(code), buffer(licence)
    attr = structs.ProgLoadAttr(
        prog_type=type_,
        insn_cnt=len(code) // INSTRUCTION_SIZE,
        insns=addressof(instructions),
        license=addressof(license_name),
        prog_name=_object_name(name),
        **further,
    )
    for _ in range(_LOAD_ATTEMPTS):
        try:
            return Handle(_bpf(CMD_PROG_LOAD, attr))
        except OSError as error:
            refusal = VerifierError(error.errno, error.strerror)
            if error.errno != errno.EAGAIN:  # EAGAIN: a signal interrupted the verifier
                break

    # The log slows the verifier down, so it is asked for only after a refusal.
    log = buffer(_VERIFIER_LOG_SIZE - 1)
    attr.log_level, attr.log_size, attr.log_buf = 1, len(log), addressof(log)
    try:
        return Handle(_bpf(CMD_PROG_LOAD, attr))
    except OSError:  # The first errno is the true one: this one may only say that the log is full.
        refusal.log = log.value.decode(errors="replace")
        raise refusal from None


def open_raw_tracepoint(program: Handle, name: str | None) -> Handle:
    """Attach to a raw tracepoint, or with no name to the function that the program was loaded for."""
    name_buffer = buffer((name or "").encode())
    attr = structs.RawTracepointAttr(name=addressof(name_buffer) if name else 0, prog_fd=program.fd)
    return Handle(_bpf(CMD_RAW_TRACEPOINT_OPEN, attr))


def create_link(attr: KernelStruct) -> Handle:
    """Attach a program, for as long as the link is open."""
    return Handle(_bpf(CMD_LINK_CREATE, attr))


def query_event(event: Handle) -> structs.EventQueryAttr:
    """What a perf event with a program is attached to."""
    attr = structs.EventQueryAttr(pid=os.getpid(), fd=event.fd)
    _bpf(CMD_TASK_FD_QUERY, attr)
    return attr


def link_to_interface(index: int, attach_type: int, program: Handle) -> Handle:
    """Attach an XDP or tc program to a network interface."""
    return create_link(structs.LinkCreateAttr(prog_fd=program.fd, target_ifindex=index, attach_type=attach_type))


def link_iterator(program: Handle, over: Handle | structs.IteratedTasks) -> Handle:
    """Tie an iterator's program to a map, or to some tasks."""
    info = u32(over.fd) if isinstance(over, Handle) else over
    attr = structs.IteratorLinkAttr(prog_fd=program.fd, attach_type=TRACE_ITER)
    attr.iter_info, attr.iter_info_len = addressof(info), sizeof(info)
    return create_link(attr)


def open_iterator(link: Handle) -> BinaryIO:
    """A file with what an iterator's program writes in one pass."""
    return open(_bpf(CMD_ITER_CREATE, structs.IteratorAttr(link_fd=link.fd)), "rb", buffering=_BATCH_BYTES)


def iterate(program: Handle, pid: int = 0) -> bytes:
    """What an iterator over tasks writes for one process, or for all. Before Linux 6.1, a `pid` gives E2BIG."""
    with link_iterator(program, structs.IteratedTasks(pid=pid)) as link, open_iterator(link) as output:
        return output.read()


def load_btf(raw: bytes) -> Handle:
    """Hand a program's types to the kernel."""
    content = buffer(raw)
    return Handle(_bpf(CMD_BTF_LOAD, structs.BtfLoadAttr(btf=addressof(content), btf_size=len(raw))))


def btf_content(btf: Handle) -> bytes:
    """The types that `load_btf` was given."""
    content = buffer(fill_info(btf, structs.BtfInfo()).btf_size)
    fill_info(btf, structs.BtfInfo(btf=addressof(content), btf_size=len(content)))
    return content.raw


def run_once(program: Handle, arguments: bytes) -> int:
    """Run a raw tracepoint program on these arguments, and return its result."""
    context = buffer(arguments)
    attr = structs.ProgTestRunAttr(prog_fd=program.fd, ctx_size_in=len(arguments), ctx_in=addressof(context))
    _bpf(CMD_PROG_TEST_RUN, attr)
    return int(attr.retval)


def ids(kind: str) -> Iterator[int]:
    """The ids of all the host's objects of one kind: "program", "map" or "btf"."""
    last_id = 0
    while True:
        attr = structs.GetIdAttr(start_id=last_id)
        try:
            _bpf(_NEXT_ID_COMMANDS[kind], attr)
        except FileNotFoundError:  # There are no more.
            return
        last_id = attr.next_id
        yield last_id


def by_id(kind: str, object_id: int) -> Handle:
    """Open an object that `ids` listed. Raises FileNotFoundError if it has gone since."""
    return Handle(_bpf(_OPEN_BY_ID_COMMANDS[kind], structs.GetIdAttr(start_id=object_id)))


def _is_btf_of_module(btf: Handle, module: str) -> bool:
    name = buffer(_MODULE_NAME_SIZE)
    info = fill_info(btf, structs.BtfInfo(name=addressof(name), name_len=len(name)))
    return bool(info.kernel_btf) and name.value == module.encode()


def module_btf(module: str) -> Handle:
    """Open the kernel's BTF object for a module, which an fentry program in that module must name."""
    for btf_id in ids("btf"):
        try:
            handle = by_id("btf", btf_id)
        except FileNotFoundError:  # It was unloaded during the walk.
            continue
        try:
            if _is_btf_of_module(handle, module):
                return handle
        except BaseException:
            handle.close()
            raise
        handle.close()
    raise FileNotFoundError(errno.ENOENT, f"module {module} has no BTF")


def enable_run_time_statistics() -> Handle:
    """Have the kernel count and time the runs of every program of the host, for as long as the handle is open."""
    return Handle(_bpf(CMD_ENABLE_STATS, structs.EnableStatsAttr(type=STATS_RUN_TIME)))
