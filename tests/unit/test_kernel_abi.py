"""The structs and constants in kernel/, compared with the running kernel's own description of them (BTF)."""

import ctypes
import importlib
import pkgutil

import pytest

import perfbpfd.kernel
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import confinement, perf, perf_structs, program_info
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.kernel.structs import KernelStruct
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.types import Int

MODULES = [
    importlib.import_module(found.name) for found in pkgutil.iter_modules(perfbpfd.kernel.__path__, "perfbpfd.kernel.")
]
# The kernel declares no struct for a sample's id, nor libseccomp's.
NOT_THE_KERNELS = {KernelStruct, perf_structs.SampleId, confinement._ArgumentTest}
STRUCTS = {
    value
    for module in MODULES
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, ctypes.Structure)
} - NOT_THE_KERNELS
CONSTANTS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": value
    for module in MODULES
    for name, value in vars(module).items()
    if isinstance(value, int) and name.isupper() and not name.startswith("_")
}
# How the name of a constant here begins, and how its name in the kernel does. The first that fits applies.
PREFIXES = {
    "bpf.CMD_": "BPF_",
    "bpf.MAP_": "BPF_MAP_TYPE_",
    "bpf.PROG_": "BPF_PROG_TYPE_",
    "bpf.": "BPF_",
    "btf_structs.": "BTF_",
    "perf.FORMAT_TIME_": "PERF_FORMAT_TOTAL_TIME_",
    "perf.SW_": "PERF_COUNT_SW_",
    "perf.": "PERF_",
    "perf_structs.": "PERF_",
}
# These are no enums in the kernel, so BTF does not have them.
MACROS = {
    "map_programs.LARGEST_ENTRY",
    "map_programs.MAP_BY_DESCRIPTOR",
    "map_programs.MAP_VALUE",
    "bpf.F_SLEEPABLE",
    "bpf.F_XDP_HAS_FRAGS",
    "bpf.INSTRUCTION_SIZE",
    "bpf_structs.OBJ_NAME_LEN",
    "btf_structs.INT_SIGNED",
    "elf_structs.EM_BPF",
    "elf_structs.ET_DYN",
    "elf_structs.PF_W",
    "elf_structs.PF_X",
    "elf_structs.PT_LOAD",
    "elf_structs.PT_TLS",
    "elf_structs.SHT_DYNSYM",
    "elf_structs.SHT_NOTE",
    "elf_structs.SHT_PROGBITS",
    "elf_structs.SHT_RELA",
    "elf_structs.SHT_STRTAB",
    "elf_structs.SHT_SYMTAB",
    "elf_structs.STT_FUNC",
    "elf_structs.STT_GNU_IFUNC",
    "elf_structs.STT_OBJECT",
    "elf_structs.STT_TLS",
    "features.ENOTSUPP",
    "features.KERNEL_FUNCTION",
    "instructions.INSTRUCTION_SIZE",
    "instructions.KERNEL_FUNCTION",
    "instructions.MAP_BY_DESCRIPTOR",
    "instructions.MAP_VALUE",
    "perf.ANY_CPU",
    "memory.MAP_BY_DESCRIPTOR",
    "perf.IOC_ENABLE",
    "perf.IOC_SET_BPF",
    "perf.MISC_COMM_EXEC",
    "perf_structs.RECORD_KSYMBOL_FLAGS_UNREGISTER",
}
PERF_FLAGS = (
    "DISABLED",
    "INHERIT",
    "MMAP",
    "MMAP2",
    "COMM",
    "FREQ",
    "TASK",
    "PRECISE_IP",
    "WATERMARK",
    "SAMPLE_ID_ALL",
    "USE_CLOCKID",
    "KSYMBOL",
    "BPF_EVENT",
    "NAMESPACES",
    "CGROUP",
)


@pytest.fixture(scope="module")
def btf():
    return Facts().btf()


def kernel_type(btf, c_name):
    name, *members = c_name.split(".")
    found = btf.named(name)
    for member in members:
        found = found.member(member).type
    return found


def bits_of(struct, name):
    """The offset and the width of a field, in bits."""
    _, c_type, *width = next(field for field in struct._fields_ if field[0] == name)
    if not width:
        return 8 * getattr(struct, name).offset, 8 * ctypes.sizeof(c_type)
    lowest_bit = int.from_bytes(bytes(struct(**{name: 1})), "little")
    return lowest_bit.bit_length() - 1, width[0]


@pytest.mark.parametrize("struct", sorted(STRUCTS, key=str), ids=lambda struct: struct.__name__)
def test_a_struct_has_the_kernels_layout(btf, struct):
    theirs = kernel_type(btf, struct.c_name)
    for name, c_type, *_ in struct._fields_:
        if (struct, name) == (perf_structs.PerfEventAttr, "flags"):
            assert bits_of(struct, name) == (theirs.member("disabled").bit_offset, 64)
            continue
        member = theirs.member(name)
        assert member, f"{struct.c_name} has no {name}"
        assert bits_of(struct, name) == (member.bit_offset, member.bits or 8 * member.type.size), name
        if isinstance(member.type, Int):
            assert (c_type(-1).value < 0) == member.type.signed, name
    if struct.is_extensible:
        assert ctypes.sizeof(struct) <= theirs.size
    else:
        assert ctypes.sizeof(struct) == theirs.size


@pytest.mark.parametrize("name", sorted(CONSTANTS.keys() - MACROS - {f"perf.{flag}" for flag in PERF_FLAGS}))
def test_a_constant_has_the_kernels_value(btf, name):
    prefix = next((prefix for prefix in PREFIXES if name.startswith(prefix)), None)
    assert prefix, f"add {name} to PREFIXES or to MACROS"
    assert CONSTANTS[name] == btf.enumerator(PREFIXES[prefix] + name.removeprefix(prefix))


@pytest.mark.parametrize("flag", PERF_FLAGS)
def test_a_perf_flag_is_the_kernels_bit_field(btf, flag):
    attr = btf.named("struct perf_event_attr")
    assert getattr(perf, flag) == 1 << attr.member(flag.lower()).bit_offset - attr.member("disabled").bit_offset


def test_program_types_have_the_kernels_names(btf):
    theirs = {value: name for name, value in btf.named("enum bpf_prog_type").enumerators if name.startswith("BPF_")}
    for number, name in enumerate(program_info.TYPE_NAMES[: len(theirs)]):
        assert theirs[number] == f"BPF_PROG_TYPE_{name.upper()}"


def test_registers_are_where_the_kernel_keeps_them(btf):
    registers = CONVENTIONS[MACHINE]
    theirs = btf.named({"x86_64": "struct pt_regs", "aarch64": "struct user_pt_regs"}[MACHINE])
    assert registers.size == theirs.size
    for name in registers.offsets.keys() & {member.name for member in theirs.members()}:
        assert 8 * registers.offsets[name] == theirs.member(name).bit_offset, name
