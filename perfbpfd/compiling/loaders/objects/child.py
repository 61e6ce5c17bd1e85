"""The child process in which libbpf reads an object, so that a damaged one cannot take the daemon with it.

libbpf goes through a whole load. Just before the kernel would get each program, the finished code is taken, and
a program that does nothing goes in its place. The daemon loads the real one once for each hook, behind its switch.
The maps that libbpf creates here are small stand-ins, since `max_memory` has not admitted the real ones yet.
"""

from __future__ import annotations

import ctypes
import mmap
import re
import resource
from collections.abc import Iterable, Iterator
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p
from dataclasses import replace
from typing import Any

from perfbpfd.base.children.connection import Connection
from perfbpfd.compiling.loaders.objects.relocated import Refusal, Relocated, RelocatedMap, RelocatedProgram, Request
from perfbpfd.compiling.loaders.short_records import SENDER_NAME
from perfbpfd.host.libbpf import libbpf
from perfbpfd.kernel import bpf
from perfbpfd.kernel.bpf_structs import MapInfo, ProgInfo
from perfbpfd.kernel.instructions import INSTRUCTION_SIZE, Opcode, instruction
from perfbpfd.kernel.libraries import declare
from perfbpfd.kernel.structs import u32, u64
from perfbpfd.kernel.syscalls import Handle

_NOTHING = instruction(Opcode.MOVE) + instruction(Opcode.EXIT)
_WARNING = 0
# Damaged types can send libbpf round in circles.
_CPU_SECONDS = 20
# The bounds of a stand-in: on the bytes of a value, and on the entries of a map of maps or of programs.
_LARGEST_VALUE, _MOST_SLOTS = 1 << 16, 1 << 16
_LONGEST_MESSAGE = 1024
_SHAPE = ("type", "key_size", "value_size", "max_entries", "map_flags")
_TYPE_IDS = ("btf_key_type_id", "btf_value_type_id")
_WITH_SLOTS = (bpf.MAP_PROG_ARRAY, bpf.MAP_ARRAY_OF_MAPS, bpf.MAP_HASH_OF_MAPS)
_RELOCATION = re.compile(r"prog '(?P<function>.*?)': relo #(?P<number>\d+): (?P<news>.*)")


class _LoadOptions(ctypes.Structure):
    """The beginning of libbpf's struct bpf_prog_load_opts."""

    _fields_ = (
        ("sz", c_size_t),
        ("attempts", c_int),
        ("expected_attach_type", u32),
        ("prog_btf_fd", u32),
        ("prog_flags", u32),
        ("prog_ifindex", u32),
        ("kern_version", u32),
        ("attach_btf_id", u32),
        ("attach_prog_fd", u32),
        ("attach_btf_obj_fd", u32),
        ("fd_array", c_void_p),
        ("func_info", c_void_p),
        ("func_info_cnt", u32),
        ("func_info_rec_size", u32),
        ("line_info", c_void_p),
        ("line_info_cnt", u32),
        ("line_info_rec_size", u32),
    )


_BeforeLoad = CFUNCTYPE(c_int, c_void_p, POINTER(_LoadOptions), c_long)
_Print = CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)


class _HandlerOptions(ctypes.Structure):
    """libbpf's struct libbpf_prog_handler_opts."""

    _fields_ = (
        ("sz", c_size_t),
        ("cookie", c_long),
        ("prog_setup_fn", c_void_p),
        ("prog_prepare_load_fn", _BeforeLoad),
        ("prog_attach_fn", c_void_p),
    )


# Each function's result, and the arguments that follow the object, program or map which it works on.
_PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {
    "bpf_object__open_mem": (c_void_p, [c_size_t, c_void_p]),
    "bpf_object__load": (c_int, []),
    "bpf_object__btf_fd": (c_int, []),
    "bpf_object__next_program": (c_void_p, [c_void_p]),
    "bpf_object__next_map": (c_void_p, [c_void_p]),
    "bpf_program__name": (c_char_p, []),
    "bpf_program__fd": (c_int, []),
    "bpf_program__insns": (c_void_p, []),
    "bpf_program__insn_cnt": (c_size_t, []),
    "bpf_program__set_insns": (c_int, [c_char_p, c_size_t]),
    "bpf_program__set_autoload": (c_int, [c_bool]),
    "bpf_map__name": (c_char_p, []),
    "bpf_map__fd": (c_int, []),
    "bpf_map__is_internal": (c_bool, []),
    "bpf_map__inner_map": (c_void_p, []),
    "bpf_map__map_extra": (u64, []),
    "bpf_map__pin_path": (c_char_p, []),
    "bpf_map__set_pin_path": (c_int, [c_char_p]),
    "bpf_map__set_max_entries": (c_int, [u32]),
    "bpf_map__set_key_size": (c_int, [u32]),
    "bpf_map__set_value_size": (c_int, [u32]),
    "bpf_map__initial_value": (c_void_p, [c_void_p]),
    "bpf_map__set_inner_map_fd": (c_int, [c_int]),
    "bpf_map__reuse_fd": (c_int, [c_int]),
    **{f"bpf_map__{field}": (u32, []) for field in (*_SHAPE, *_TYPE_IDS)},
    "btf__add_func_proto": (c_int, [c_int]),
    "btf__add_func": (c_int, [c_char_p, c_int, c_int]),
    "btf__raw_data": (c_void_p, [c_void_p]),
}


class _Relocator:
    """Relocates one object whose programs lie in these sections."""

    def __init__(self, sections: Iterable[str]) -> None:
        self._lib = libbpf()
        declare(self._lib, {name: (result, [c_void_p, *others]) for name, (result, others) in _PROTOTYPES.items()})
        self._warnings: list[str] = []
        self._subjects: dict[tuple[str, str], str] = {}
        self._unmatched: dict[tuple[str, int], str] = {}
        self._programs: dict[str, RelocatedProgram] = {}
        # libbpf keeps only the addresses of these two.
        self._on_message, self._on_load = _Print(self._note_message), _BeforeLoad(self._take_program)
        self._lib.libbpf_set_print(self._on_message)
        handler = _HandlerOptions(ctypes.sizeof(_HandlerOptions), prog_prepare_load_fn=self._on_load)
        for section in sections:
            self._lib.libbpf_register_prog_handler(section.encode(), bpf.PROG_KPROBE, 0, ctypes.byref(handler))

    def _note_message(self, level: int, format_: bytes, arguments: int) -> int:
        """Keep libbpf's warnings, and what it says of the relocations that it cannot make."""
        text = bpf.buffer(_LONGEST_MESSAGE)
        ctypes.CDLL(None).vsnprintf(text, c_size_t(len(text)), format_, c_void_p(arguments))
        message = text.value.decode(errors="replace").strip().removeprefix("libbpf: ")
        if level == _WARNING:
            self._warnings.append(message)
        elif relocation := _RELOCATION.fullmatch(message):
            function, key = relocation["function"], (relocation["function"], relocation["number"])
            if subject := re.fullmatch(r"<\w+> \[\d+\] (.*?)( \(.*| = .*)?", relocation["news"]):
                self._subjects[key] = subject[1]
            elif poisoned := re.match(r"substituting insn #(\d+)", relocation["news"]):
                self._unmatched[function, int(poisoned[1])] = self._subjects.get(key, "")
        return 0

    def _take_program(self, program: int, options_pointer: Any, _: int) -> int:
        lib, options = self._lib, options_pointer.contents
        self._programs[lib.bpf_program__name(program).decode(errors="replace")] = RelocatedProgram(
            ctypes.string_at(lib.bpf_program__insns(program), lib.bpf_program__insn_cnt(program) * INSTRUCTION_SIZE),
            ctypes.string_at(options.func_info, options.func_info_cnt * options.func_info_rec_size),
            ctypes.string_at(options.line_info, options.line_info_cnt * options.line_info_rec_size),
        )
        options.func_info_cnt = options.line_info_cnt = 0
        return int(lib.bpf_program__set_insns(program, _NOTHING, len(_NOTHING) // INSTRUCTION_SIZE))

    def _each(self, kind: str, object_: int) -> Iterator[int]:
        """The object's programs, or its maps."""
        item = None
        while item := getattr(self._lib, f"bpf_object__next_{kind}")(object_, item):
            yield item

    def _declared_spec(self, map_: int) -> bpf.MapSpec:
        lib = self._lib
        shape = (getattr(lib, f"bpf_map__{field}")(map_) for field in _SHAPE)
        spec = bpf.MapSpec(lib.bpf_map__name(map_).decode(errors="replace"), *shape)
        inner = lib.bpf_map__inner_map(map_)
        return replace(spec, companion=self._declared_spec(inner)) if inner else spec

    def _prepare(self, map_: int) -> RelocatedMap:
        """Describe a map, and make the one that libbpf is to use here private and small."""
        lib, spec = self._lib, self._declared_spec(map_)
        made = RelocatedMap(-1, spec, {"map_extra": lib.bpf_map__map_extra(map_)})
        if lib.bpf_map__is_internal(map_):
            # libbpf puts the object's name before that of a standard section.
            made.section = spec.name[spec.name.index(".") :]
        made.was_to_be_pinned = bool(lib.bpf_map__pin_path(map_))
        lib.bpf_map__set_pin_path(map_, None)
        lib.bpf_map__set_max_entries(map_, _stand_in_spec(spec).entries)
        if spec.companion:
            lib.bpf_map__set_inner_map_fd(map_, _create_stand_in(spec.companion))
        if spec.type in bpf.OUTPUTS:
            # An output may declare its records' type as that of its values, which the kernel must not see.
            size = 0 if spec.type == bpf.MAP_RINGBUF else 4
            lib.bpf_map__set_key_size(map_, size)
            lib.bpf_map__set_value_size(map_, size)
        elif spec.value_size > _LARGEST_VALUE:
            # libbpf would resize the BTF with the value. So it gets a map of ours, which has no types and no content.
            if spec.type in bpf.HASHES_AND_ARRAYS:
                made.further |= {field: getattr(lib, f"bpf_map__{field}")(map_) for field in _TYPE_IDS}
            if made.section and not made.section.startswith(".bss"):
                address = lib.bpf_map__initial_value(map_, ctypes.byref(c_size_t()))
                made.content = ctypes.string_at(address, spec.value_size)
            lib.bpf_map__reuse_fd(map_, _create_stand_in(spec))
        return made

    def _complete(self, made: RelocatedMap, map_: int, names: dict[tuple[bool, int], str]) -> None:
        """Add what is known once the map exists. `names` are by whether it is a program's, and by id."""
        made.fd = self._lib.bpf_map__fd(map_)
        info = bpf.fill_info(Handle(made.fd), MapInfo())
        made.further = {field: getattr(info, field) for field in _TYPE_IDS} | made.further
        created = bpf.Map(replace(made.spec, entries=info.max_entries), Handle(made.fd), cpus=1)
        if made.section:
            content = made.content if made.spec.value_size > _LARGEST_VALUE else created.lookup(bytes(4))
            made.content = content if content and any(content) else b""
        elif made.spec.type in _WITH_SLOTS:
            for key, value in _slots(created):
                made.slots[key] = names[made.spec.type == bpf.MAP_PROG_ARRAY, int.from_bytes(value, "little")]

    def _with_senders_type(self, raw: bytes) -> bytes:
        """The object's BTF, with a static function for the subprogram that short_records.py may add."""
        lib, size = self._lib, u32()
        btf = lib.btf__new(raw, len(raw))
        lib.btf__add_func(btf, SENDER_NAME.encode(), 0, lib.btf__add_func_proto(btf, 0))
        address = lib.btf__raw_data(btf, ctypes.byref(size))
        return ctypes.string_at(address, size.value)

    def _names_by_id(self, object_: int) -> dict[tuple[bool, int], str]:
        names = {}
        for kind, info in (("map", MapInfo), ("program", ProgInfo)):
            for item in self._each(kind, object_):
                handle = Handle(getattr(self._lib, f"bpf_{kind}__fd")(item))
                name = getattr(self._lib, f"bpf_{kind}__name")(item).decode(errors="replace")
                names[kind == "program", bpf.fill_info(handle, info()).id] = name
        return names

    def relocate(self, content: bytes) -> Relocated | Refusal:
        lib = self._lib
        object_ = lib.bpf_object__open_mem(content, len(content), None)
        if error := lib.libbpf_get_error(object_):
            return Refusal(-error, self._warnings)
        for program in self._each("program", object_):
            lib.bpf_program__set_autoload(program, True)
        prepared = {map_: self._prepare(map_) for map_ in self._each("map", object_)}
        if (error := lib.bpf_object__load(object_)) or lib.bpf_object__btf_fd(object_) < 0:
            return Refusal(-error, self._warnings)
        names = self._names_by_id(object_)
        for map_, made in prepared.items():
            self._complete(made, map_, names)
        btf = self._with_senders_type(bpf.btf_content(Handle(lib.bpf_object__btf_fd(object_))))
        version = lib.libbpf_major_version(), lib.libbpf_minor_version()
        return Relocated(btf, list(prepared.values()), self._programs, self._unmatched, version)


def _stand_in_spec(spec: bpf.MapSpec) -> bpf.MapSpec:
    most_entries = mmap.PAGESIZE if spec.type == bpf.MAP_RINGBUF else _MOST_SLOTS if spec.type in _WITH_SLOTS else 1
    value_size = spec.value_size if spec.value_size <= _LARGEST_VALUE else 8
    return replace(spec, value_size=value_size, entries=min(spec.entries, most_entries))


def _create_stand_in(spec: bpf.MapSpec) -> int:
    """The descriptor of a small map like this one, which stays open until the child ends."""
    return bpf.Map.create(_stand_in_spec(spec), cpus=1).handle.fd


def _slots(table: bpf.Map) -> Iterable[tuple[bytes, bytes]]:
    """The keys of a map of maps or of programs that are in use, each with the id of what is there."""
    if table.spec.type == bpf.MAP_HASH_OF_MAPS:
        return table.items()
    keys = (index.to_bytes(4, "little") for index in range(table.spec.entries))
    return [(key, value) for key in keys if (value := table.lookup(key))]


def serve() -> None:
    """Answer the daemon's one request."""
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    daemon = Connection()
    request: Request = daemon.receive(Request)
    try:
        answer = _Relocator(request.sections).relocate(request.content)
    except OSError as error:
        answer = Refusal(error.errno or 0, [f"the kernel refuses one of its maps: {error.strerror}"])
    daemon.send(answer)
