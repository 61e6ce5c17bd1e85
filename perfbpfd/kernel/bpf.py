"""bpf(2): maps, programs and links."""

from __future__ import annotations

import ctypes
import errno
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from perfbpfd.kernel.syscalls import Handle, syscall

MAP_HASH, MAP_ARRAY, MAP_PERF_EVENT_ARRAY, MAP_PERCPU_HASH, MAP_PERCPU_ARRAY = 1, 2, 4, 5, 6
MAP_LRU_HASH, MAP_LRU_PERCPU_HASH = 9, 10
F_MMAPABLE = 0x400
PROG_KPROBE, PROG_TRACEPOINT, PROG_PERF_EVENT, PROG_RAW_TRACEPOINT, PROG_TRACING = 2, 5, 7, 17, 26
TRACE_FENTRY, TRACE_FEXIT = 24, 25

_MAP_CREATE, _MAP_LOOKUP, _MAP_UPDATE, _MAP_DELETE, _PROG_LOAD = 0, 1, 2, 3, 5
_PROG_TEST_RUN, _OBJ_GET_INFO, _RAW_TRACEPOINT_OPEN, _MAP_LOOKUP_BATCH, _ENABLE_STATS = 10, 15, 17, 24, 32
# The commands for the next id, and for a descriptor by id.
_BY_ID = {"program": (11, 13), "map": (12, 14), "btf": (23, 19)}
_LOG_SIZE = 1 << 24
# A batch must have room for all the keys of one bucket of a hash map.
_BATCH_BYTES, _LARGEST_BUCKET = 1 << 15, 32

Buffer = ctypes.Array[ctypes.c_char]


def buffer(content: bytes | int) -> Buffer:
    return ctypes.create_string_buffer(content)


def _command(number: int, layout: str, *fields: int | bytes | Buffer) -> tuple[int, bytes]:
    """A buffer among the fields is passed by address. Returns the result and the updated attributes."""
    packed = (ctypes.addressof(field) if isinstance(field, ctypes.Array) else field for field in fields)
    attr = buffer(struct.pack("=" + layout, *packed))
    return syscall("bpf", number, ctypes.addressof(attr), len(attr) - 1), attr.raw


def _object_name(name: str) -> bytes:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:15].encode()


@dataclass(frozen=True)
class MapSpec:
    name: str
    type: int
    key_size: int
    value_size: int
    entries: int
    flags: int = 0


class Map:
    """`value_size` is what a lookup returns: for a per-CPU map, a padded value for each possible CPU."""

    def __init__(self, spec: MapSpec, handle: Handle, cpus: int) -> None:
        self.spec = spec
        self.handle = handle
        per_cpu = spec.type in (MAP_PERCPU_HASH, MAP_PERCPU_ARRAY, MAP_LRU_PERCPU_HASH)
        self.value_size = (spec.value_size + 7) // 8 * 8 * cpus if per_cpu else spec.value_size

    @classmethod
    def create(cls, spec: MapSpec, cpus: int) -> Map:
        shape = (spec.type, spec.key_size, spec.value_size, spec.entries, spec.flags)
        fd, _ = _command(_MAP_CREATE, "5I8x16s", *shape, _object_name(spec.name))
        return cls(spec, Handle(fd), cpus)

    def fits(self) -> bool:
        """Whether the descriptor really is a map of the spec's shape."""
        spec = self.spec
        try:
            type_, _, *shape = struct.unpack_from("=5I", object_info(self.handle, bytes(24)))
        except OSError:
            return False
        return (type_, *shape) == (spec.type, spec.key_size, spec.value_size, spec.entries)

    def lookup(self, key: bytes) -> bytes | None:
        value = buffer(self.value_size)
        try:
            _command(_MAP_LOOKUP, "I4xQQQ", self.handle.fd, buffer(key), value, 0)
        except FileNotFoundError:
            return None
        return value.raw

    def update(self, key: bytes, value: bytes) -> None:
        _command(_MAP_UPDATE, "I4xQQQ", self.handle.fd, buffer(key), buffer(value), 0)

    def delete(self, key: bytes) -> bool:
        try:
            _command(_MAP_DELETE, "I4xQ", self.handle.fd, buffer(key))
        except FileNotFoundError:
            return False
        return True

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """Read in batches, which go bucket by bucket: the walk ends even while keys come and go."""
        key_size, value_size = self.spec.key_size, self.value_size
        most = min(self.spec.entries, max(_BATCH_BYTES // (key_size + value_size), _LARGEST_BUCKET))
        keys, values, cursor = buffer(key_size * most), buffer(value_size * most), buffer(max(key_size, 8))
        start, more = 0, True
        while more:
            places = map(ctypes.addressof, (cursor, keys, values))
            attr = buffer(struct.pack("=4Q2I2Q", start, *places, most, self.handle.fd, 0, 0))
            try:
                syscall("bpf", _MAP_LOOKUP_BATCH, ctypes.addressof(attr), len(attr) - 1)
            except FileNotFoundError:
                more = False
            start = ctypes.addressof(cursor)
            count = struct.unpack_from("=I", attr, 32)[0]
            raw_keys = ctypes.string_at(keys, count * key_size)
            raw_values = ctypes.string_at(values, count * value_size)
            for n in range(count):
                yield (
                    raw_keys[n * key_size : (n + 1) * key_size],
                    raw_values[n * value_size : (n + 1) * value_size],
                )

    def mmap(self) -> mmap.mmap:
        return mmap.mmap(self.handle.fd, self.value_size * self.spec.entries)


def charged_memory(handle: Handle) -> int:
    """The bytes that the kernel says a map takes."""
    with open(f"/proc/self/fdinfo/{handle.fd}") as info:
        found = re.search(r"^memlock:\s*(\d+)", info.read(), re.MULTILINE)
    return int(found[1]) if found else 0


class VerifierError(OSError):
    """The kernel refused a program. `log` is all that the verifier said."""

    log = ""


def load_program(type_: int, code: bytes, name: str, attach_type: int = 0, btf_id: int = 0, btf_fd: int = 0) -> Handle:
    def load(log: Buffer | None) -> Handle:
        logging = (1, len(log), log) if log else (0, 0, 0)
        program = (type_, len(code) // 8, buffer(code), buffer(b"GPL"))
        target = (attach_type, btf_id, btf_fd)
        return Handle(
            _command(_PROG_LOAD, "IIQQIIQ8x16s4xI36xII4x", *program, *logging, _object_name(name), *target)[0]
        )

    for _ in range(5):
        try:
            return load(None)
        except OSError as error:
            refusal = VerifierError(error.errno, error.strerror)
            if error.errno != errno.EAGAIN:  # EAGAIN: a signal interrupted the verifier
                break
    log = buffer(_LOG_SIZE - 1)
    try:
        return load(log)
    except OSError:
        refusal.log = log.value.decode(errors="replace")
        raise refusal from None


def open_raw_tracepoint(program: Handle, name: str | None) -> Handle:
    """Attach to a raw tracepoint, or with no name to the function that the program was loaded for."""
    return Handle(_command(_RAW_TRACEPOINT_OPEN, "QI4x", buffer(name.encode()) if name else 0, program.fd)[0])


def run_once(program: Handle, arguments: bytes) -> int:
    """Run a raw tracepoint program on these arguments, and return its result."""
    _, attr = _command(_PROG_TEST_RUN, "I36xI4xQ24x", program.fd, len(arguments), buffer(arguments))
    return int(struct.unpack_from("=I", attr, 4)[0])


def object_info(handle: Handle, request: bytes) -> bytes:
    """The object's info struct, cut to the length that this kernel fills."""
    info = buffer(request)
    _, attr = _command(_OBJ_GET_INFO, "IIQ", handle.fd, len(request), info)
    return info.raw[: struct.unpack_from("=I", attr, 4)[0]]


def ids(kind: str) -> Iterator[int]:
    last = 0
    while True:
        try:
            _, attr = _command(_BY_ID[kind][0], "III", last, 0, 0)
        except FileNotFoundError:
            return
        last = struct.unpack_from("=I", attr, 4)[0]
        yield last


def by_id(kind: str, object_id: int) -> Handle:
    return Handle(_command(_BY_ID[kind][1], "III", object_id, 0, 0)[0])


def module_btf(module: str) -> Handle:
    """The kernel's BTF object for a module, which an fentry program there must name."""
    for btf_id in ids("btf"):
        try:
            handle = by_id("btf", btf_id)
        except FileNotFoundError:
            continue
        name = buffer(64)
        info = object_info(handle, struct.pack("=QIIQII", 0, 0, 0, ctypes.addressof(name), len(name), 0))
        if name.value == module.encode() and struct.unpack_from("=I", info, 28)[0]:
            return handle
        handle.close()
    raise FileNotFoundError(errno.ENOENT, f"module {module} has no BTF")


def enable_run_time_statistics() -> Handle:
    """On for every program of the host, for as long as the handle is open."""
    return Handle(_command(_ENABLE_STATS, "I", 0)[0])
