"""Finding the right file and the right functions for a uprobe."""

import lzma
import os
import random
import shutil
import struct
import subprocess

import pytest

from perfbpfd.base.errors import ConfigError, ProbeError, Reason
from perfbpfd.host import binaries, locations
from perfbpfd.host.elf.answers import Needs, Returns, TypeKind
from perfbpfd.host.elf.breakpoints import TAKES_BREAKPOINT
from perfbpfd.host.elf.spellings import spellings
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import Wanted
from tests.support import workloads


@pytest.fixture
def facts():
    made = Facts()
    yield made
    made.close_binaries()


def functions(path, pattern, facts):
    [copy] = binaries.distinct([str(path)], ())
    return facts.binary(copy).functions(pattern, Needs(Returns.PAIRED), 512).found


def test_a_file_replaced_after_planning_is_not_opened(tmp_path):
    for name in ("program", "upgrade"):
        (tmp_path / name).write_text(name)
    [copy] = binaries.distinct([str(tmp_path / "program")], ())
    with copy.pinned() as path:
        os.replace(tmp_path / "upgrade", tmp_path / "program")
        with open(path) as file:
            assert file.read() == "program"
    with pytest.raises(OSError, match="replaced"), copy.pinned():
        pass


def test_links_under_another_root_stay_there(tmp_path):
    (tmp_path / "usr/bin").mkdir(parents=True)
    (tmp_path / "bin").symlink_to("usr/bin")
    (tmp_path / "usr/bin/java").symlink_to("/etc/../../alternative")
    (tmp_path / "alternative").symlink_to("/opt/java")
    (tmp_path / "loop").symlink_to("/loop")
    assert binaries.inside(str(tmp_path), "/bin/java") == f"{tmp_path}/opt/java"
    assert binaries.distinct((), [binaries.inside(str(tmp_path), "/loop")]) == []


def test_a_short_name_is_a_library_or_else_a_program(tmp_path):
    for path in (
        "usr/lib/libc.so",
        "usr/lib/libc.so.6",
        "usr/lib/libcap.so.2",
        "usr/lib64/libjvm.so",
        "usr/sbin/nginx",
    ):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    (tmp_path / "lib").symlink_to("/usr/lib")
    found = {
        name: locations.paths_under(str(tmp_path), name) for name in ("libc", "libjvm", "nginx", "libcap.so.2", "no")
    }
    assert found == {
        "libc": ["/usr/lib/libc.so.6"],
        "libjvm": ["/usr/lib64/libjvm.so"],
        "nginx": ["/usr/sbin/nginx"],
        "libcap.so.2": ["/usr/lib/libcap.so.2"],
        "no": [],
    }


def test_libc_is_musl_too_and_no_32_bit_library_until_that_runs(tmp_path):
    musl, narrow = f"/usr/lib/{MACHINE}-linux-musl/libc.so", "/usr/lib/libc-2.28.so"
    for path, content in {musl: b"\x7fELF\x02", "/usr/lib64/libc.so.6": b"\x7fELF\x02", narrow: b"\x7fELF\x01"}.items():
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path[1:]).write_bytes(content)
    (tmp_path / f"usr/lib/ld-musl-{MACHINE}.so.1").symlink_to(musl)
    (tmp_path / "usr/lib/libc.so.6").symlink_to(narrow)
    assert locations.ways_under([str(tmp_path)], "libc") == [f"{tmp_path}/usr/lib64/libc.so.6", f"{tmp_path}{musl}"]
    for path in (musl, narrow, f"/lib/ld-musl-{MACHINE}.so.1", "/usr/lib/i386-linux-musl/libc.so"):
        assert locations.covered("libc", path), path


TABLES = """
static int first(void) { return 1; }
int second(void) { return 2; }
static const struct { long kind; const char *name; int (*steps[3])(void); } fixed = {7, "x", {first, 0, second}};
static int (*changing[])(void) = {first};
const void *methods(void) { return &fixed; }
const void *plugins(void) { return changing; }
const void *chooses(int which) { return which ? &fixed : 0; }
int main(void) {}
"""


@pytest.mark.parametrize("options", ["-O2 -shared -fPIC -fuse-ld=lld", "-O0 -fno-pie -no-pie"])
def test_a_function_is_found_through_a_table_only_if_the_file_proves_it(tmp_path, facts, options):
    whole, stripped = tmp_path / "whole", tmp_path / "stripped"
    subprocess.run(["gcc", "-xc", "-", "-rdynamic", *options.split(), "-o", whole], input=TABLES.encode(), check=True)
    subprocess.run(["strip", whole, "-o", stripped], check=True)
    for word, name in ((2, "first"), (4, "second")):
        [found], [named] = functions(stripped, f"methods()[{word}]", facts), functions(whole, name, facts)
        assert (found.name, found.address) == (f"methods()[{word}]", named.address)
    problems = {"methods()[1]": "not point", "methods()[3]": "not point", "plugins()[0]": "may change"}
    for pattern, problem in {**problems, "chooses()[2]": "does more"}.items():
        with pytest.raises(ProbeError, match=problem):
            functions(stripped, pattern, facts)


@pytest.mark.parametrize(
    ("location", "function"),
    [
        ("/a:b/c", "main"),
        ("/bin/shop", "shop::Cart::add(char const*, int) const"),
        ("/bin/shop", "shop::named[abi:cxx11]"),
        ("/bin/shop", "<shop::Cart as core::fmt::Display>::fmt"),
        ("/usr/lib/*/bin/server", "net/http.(*conn).serve"),
        ("libstdc++.so.6", "operator new"),
    ],
)
def test_a_target_is_split_where_its_function_begins(location, function):
    target = f"{location}:{function}"
    assert load_text(f"probes: {{p: {{uprobe: '{target}'}}}}")
    assert sources()["uprobe"].split(target) == (location, function)


@pytest.mark.parametrize(
    "target", ["/bin/shop::add", "shop::add", "./shop:add", "bin/shop:add", "/bin/shop", "/bin/shop:"]
)
def test_a_target_without_a_file_or_a_function_is_refused(target):
    with pytest.raises(ConfigError, match="/absolute/path:function"):
        load_text(f"probes: {{p: {{uprobe: '{target}'}}}}")


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("/bin/sh:shop:add", Reason.ABSENT),
        ("/bin/sh/more:add", Reason.ABSENT),
        ("/usr:add", Reason.ABSENT),
        ("/dev/null:add", Reason.ABSENT),
        ("/not/yet:add", Reason.BINARY),
        ("libnotyet:add", Reason.BINARY),
    ],
)
def test_only_a_file_that_can_appear_is_waited_for(facts, target, reason):
    with pytest.raises(ProbeError) as raised:
        sources()["uprobe"].find(target, facts, Wanted())
    assert raised.value.reason is reason


@pytest.mark.parametrize(
    ("symbol", "shown", "also"),
    [
        ("_ZNK4shop4Cart5totalEv", "shop::Cart::total() const", ["shop::Cart::total", "shop::Cart::total()"]),
        ("_ZN4shop6largerIiEET_S1_S1_", "shop::larger<int>(int, int)", ["shop::larger", "shop::larger<int>"]),
        ("_ZN4shop3BoxIiElsEi", "shop::Box<int>::operator<<(int)", ["shop::Box::operator<<"]),
        ("_ZN4shop5namedB5cxx11Ei", "shop::named(int)", ["shop::named", "shop::named[abi:cxx11]"]),
        ("_ZN4crab4shop5parse17h0123456789abcdefE", "crab::shop::parse", []),
        ("_RNvMNtCs1_4crab4shopNtB2_4Cart3add", "crab::shop::Cart::add", ["<crab::shop::Cart>::add"]),
        ("main.(*Stack[go.shape.int]).Push", "main.(*Stack[...]).Push", ["main.(*Stack).Push"]),
    ],
)
def test_spellings(symbol, shown, also):
    spelling = spellings([symbol])[symbol]
    assert spelling.shown == shown and spelling.forms >= set(also)


def test_a_glob_takes_no_piece_of_a_function(facts, tmp_path):
    names = ("work", "work.part.0", "work.cold", "work.isra.0", "worker.constprop.0", "works.part.1.isra.0")
    source = "".join(f'void f{n}(void) asm("{name}"); void f{n}(void) {{}}\n' for n, name in enumerate(names))
    subprocess.run(["gcc", "-shared", "-xc", "-o", tmp_path / "lib.so", "-"], input=source.encode(), check=True)
    assert sorted(function.name for function in functions(tmp_path / "lib.so", "work*", facts)) == [
        "work",
        "work",
        "worker",
    ]


def test_the_note_of_a_dropped_function_is_no_site(facts, tmp_path):
    options = ("-fuse-ld=lld", "-ffunction-sections", "-Wl,--gc-sections", "-Wl,--no-rosegment")
    subprocess.run(["gcc", *options, "-o", tmp_path / "markers", workloads.SOURCES / "markers.c"], check=True)
    assert "dropped" in subprocess.getoutput(f"readelf --notes {tmp_path}/markers")
    sites = sources()["usdt"].find(f"{tmp_path}/markers:other:*", facts, Wanted()).sites
    assert {site.function for site in sites} == {"other:address", "other:real", "other:twelve"}


@pytest.mark.parametrize("identified_by", ["--build-id", "--build-id=none"])
def test_the_debug_file_of_another_build_is_not_used(facts, tmp_path, identified_by):
    def build(name, level):
        script = f"gcc {level} -Wl,{identified_by} {workloads.SOURCES}/markers.c -o {name}"
        subprocess.run(f"{script} && objcopy --only-keep-debug {name} symbols", shell=True, cwd=tmp_path, check=True)

    build("program", "-O1")
    subprocess.run(["objcopy", "--strip-all", "--add-gnu-debuglink=symbols", "program"], cwd=tmp_path, check=True)
    assert len(functions(tmp_path / "program", "fire", facts)) == 1
    build("other", "-O0")
    with pytest.raises(ProbeError, match="no function fire"):
        functions(shutil.copy(tmp_path / "program", tmp_path / "again"), "fire", facts)


def test_a_damaged_file_is_read_or_refused(facts, tmp_path):
    whole, rng, refused = workloads.build("target").read_bytes(), random.Random(5), 0
    for number in range(300):
        content = bytearray(whole)
        # The headers and the tables are at the two ends.
        for _ in range(30):
            content[rng.randrange(-8000, 1000)] = rng.randrange(256)
        (tmp_path / str(number)).write_bytes(content)
        try:
            functions(tmp_path / str(number), "*", facts)
        except ProbeError as error:
            assert error.reason is not Reason.RESOURCES
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize("size", [0, 10, 64, 5000])
def test_a_file_that_is_cut_short_is_refused(facts, tmp_path, size):
    (tmp_path / "short").write_bytes(workloads.build("target").read_bytes()[:size])
    with pytest.raises(ProbeError, match="not a 64-bit ELF file"):
        functions(tmp_path / "short", "*", facts)


def test_a_file_that_claims_gigabytes_of_symbols_is_refused_and_the_next_is_read(facts, tmp_path):
    content = bytearray(workloads.build("target").read_bytes())
    headers, count = struct.unpack_from("<Q12xH", content, 0x28)
    [table] = [at for at in range(headers, headers + 64 * count, 64) if content[at + 4] == 2]
    struct.pack_into("<Q", content, table + 32, 24 << 27)
    (tmp_path / "huge").write_bytes(content)
    os.truncate(tmp_path / "huge", 4 << 30)
    with pytest.raises(ProbeError) as raised:
        functions(tmp_path / "huge", "call", facts)
    assert raised.value.reason is Reason.UNREADABLE
    assert len(functions(workloads.build("target"), "call", facts)) == 1


def test_packed_symbols_that_swell_are_given_up(facts, tmp_path):
    program = shutil.copy(workloads.build("target"), tmp_path)
    (tmp_path / "zeros").write_bytes(lzma.compress(bytes(129 << 20), preset=0))
    subprocess.run(["objcopy", "--strip-all", f"--add-section=.gnu_debugdata={tmp_path}/zeros", program], check=True)
    with pytest.raises(ProbeError, match="no function call"):
        functions(program, "call", facts)


def test_a_glob_finds_a_file_behind_hundreds_of_folders_that_lack_it(tmp_path):
    for number in range(300):
        (tmp_path / f"store/{number:03}").mkdir(parents=True)
    (tmp_path / "store/299/libssl.so").touch()
    assert locations.paths_under(str(tmp_path), "/store/*/libssl.so") == ["/store/299/libssl.so"]


def test_damaged_debug_information_is_read_or_refused(facts, tmp_path):
    subprocess.run(["gcc", "-O2", "-g", "-o", tmp_path / "orders", workloads.SOURCES / "orders.c"], check=True)
    whole, rng, read = (tmp_path / "orders").read_bytes(), random.Random(24), 0
    start = whole.index(b"GCC: (")
    for number in range(150):
        content = bytearray(whole)
        # The debug information lies between the compiler's mark and the table of symbols.
        for _ in range(rng.choice((1, 4, 30))):
            content[rng.randrange(start, len(whole) - 4500)] = rng.randrange(256)
        (tmp_path / str(number)).write_bytes(content)
        [copy] = binaries.distinct([str(tmp_path / str(number))], ())
        binary = facts.binary(copy)
        try:
            [place] = binary.functions("book", Needs(), 512).found
            prototype, order = binary.prototype(place), binary.type_named("order_t")
            read += bool(prototype and order and order.kind is TypeKind.STRUCT and binary.members(order.entry))
        except ProbeError as error:
            assert error.reason is not Reason.RESOURCES
    assert 0 < read < 150


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_arguments_are_found_in_a_program_for_arm64(tmp_path, level):
    command = ["clang", "--target=aarch64-linux-gnu", "-g", level, "-shared", "-nostdlib", "-fuse-ld=lld", "-xc", "-"]
    source = "struct span { long a, b; }; long book(double d, struct span s, short n) { return d + s.a + s.b + n; }"
    subprocess.run([*command, "-o", tmp_path / "arm.so"], input=source.encode(), check=True)
    [copy], facts = binaries.distinct([str(tmp_path / "arm.so")], ()), Facts(machine="aarch64")
    [place] = facts.binary(copy).functions("book", Needs(Returns.PAIRED), 512).found
    parameters = facts.binary(copy).prototype(place).parameters
    facts.close_binaries()
    assert [[part.register for part in each.slices] for each in parameters] == [[], ["x0", "x1"], ["x2"]]


@pytest.mark.parametrize(
    ("machine", "works", "fails"),
    [
        (
            "x86_64",
            "55 4157 c3 f3c3 f30f1efa 488b0500000000 64488b0425 e900 0f8400 ffe0 a4 90 660f6fc1",
            # lock, vmovq, evex, notrack jmp, cs nop, rep stos, pushf, syscall, ud2, int3, xchg r8, xbegin, a far jump
            "f0ff07 c4e1f97ec0 62f17c48 3effe0 662e0f1f84 f348ab 9c 0f05 0f0b cc 4990 c7f8 ff28 6666e8 67e8",
        ),
        (
            "aarch64",
            "fd7bbfa9 c0035fd6 3f2303d5 5f2403d5 00000090 01000014 400000b4 00fcdfc8 40d03bd5",
            # ldr of a literal, ldxr, stxr, retaa, autiasp, svc, brk, msr, cpyp
            "40000058 007c5fc8 017c02c8 ff0b5fd6 bf2303d5 010000d4 000020d4 40d01bd5 4004011d",
        ),
    ],
)
def test_the_instructions_that_take_a_breakpoint(machine, works, fails):
    taken = [each for each in f"{works} {fails}".split() if TAKES_BREAKPOINT[machine](bytes.fromhex(each))]
    assert taken == works.split()
