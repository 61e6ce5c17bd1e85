"""Where breakpoints go: each call counts once and no program notices, or else the probe is refused or has a gap."""

import json
import shutil

import pytest

from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import cli, sh
from tests.support.workloads import build, run

FOLDED = """
#include <sys/sdt.h>
#define KEEP __attribute__((noinline))
KEEP void put(long *count) { ++*count; }
KEEP void put_negative(long *count) { ++*count; }
KEEP void puts_two(long *count) { *count += 2; }
KEEP void opened(long number) { DTRACE_PROBE1(shop, opened, number); }
KEEP void closed(long number) { DTRACE_PROBE1(shop, closed, number); }
int main(void)
{
    static long count;
    for (int i = 0; i < 100; i++)
        put(&count), opened(i);
    for (int i = 0; i < 7; i++)
        put_negative(&count), puts_two(&count), closed(i);
}
"""
PARTS = """
#include <coroutine>
struct Pages {
    struct promise_type {
        Pages get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
        std::suspend_always initial_suspend() { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        std::suspend_always yield_value(int) { return {}; }
        void return_void() {}
        void unhandled_exception() {}
    };
    std::coroutine_handle<promise_type> handle;
};
volatile int seen;
namespace feed {
__attribute__((noinline)) Pages download(int pages) { while (pages--) co_yield pages; }
__attribute__((noinline)) void spread(int count) {
#pragma omp parallel for num_threads(3)
    for (int i = 0; i < count; i++) seen = i;
}
}
Pages (*volatile begin)(int) = feed::download;
void (*volatile share)(int) = feed::spread;
int main()
{
    for (int i = 0; i < 10; i++) {
        auto handle = begin(5).handle;
        while (!handle.done()) handle.resume();
        handle.destroy();
        share(9);
    }
}
"""
WRAPPED = """
__attribute__((noipa, symver("parse@@V2"))) int parse_new(const char *text) { return text ? *text : 0; }
__attribute__((noipa, symver("parse@V1"))) int parse_old(const char *text) { return text ? parse_new(text) : -1; }
"""
CALLS_WRAPPER = """
asm(".symver parse, parse@V1");
int parse(const char *text);
int main(void) { for (int i = 0; i < 100; i++) parse(i < 40 ? 0 : "x"); }
"""
INLINED = """
volatile long calls, balance;
void charge(int cents) { calls++; balance -= cents; }
static void refund(int cents) { balance += cents; }
void (*volatile later)(int) = charge;
int main(void)
{
    for (int i = 0; i < 900; i++) {
        __asm__ volatile("" : "+r"(i));
        charge(i), refund(2);
    }
    for (int i = 0; i < 100; i++)
        later(1);
}
"""
HASHED = """
asm(".text; .globl BORINGSSL_bcm_text_start; BORINGSSL_bcm_text_start:");
void hashed(void) {}
asm(".text; .globl BORINGSSL_bcm_text_end; BORINGSSL_bcm_text_end:");
void plain(void) {}
int main(void) { hashed(), plain(); }
"""


@pytest.fixture
def compiled(tmp_path):
    def compile_(source, command, name="program"):
        (tmp_path / "source").write_text(source)
        language = "c++" if "++" in command else "c"
        compiler, _, options = command.partition(" ")
        sh(f"cd {tmp_path} && {compiler} -x{language} source -xnone -o {name} {options}")
        return str(tmp_path / name)

    return compile_


def skipped(metrics):
    gaps = metrics.by("probe_gaps_total", "probe", "reason")
    return {probe for (probe, reason), count in gaps.items() if count and reason == "skipped"}


@pytest.mark.parametrize("machine", [each for each in ["x86_64"] if each == MACHINE])
def test_awkward_functions_count_once_and_keep_working(start, tmp_path, machine):
    program = shutil.copy(build("shapes", machine, ("-O2",)), tmp_path)
    counted = [f"{program}:{name}" for name in ("locked", "exchanges", "fills", "flags", "halves", "searches")]
    timed = [f"{program}:{name}" for name in ("locked", "dispatch", "relays", "measures", "is_called_from_here")]
    daemon = start(f"""
        counted: {{uprobe: {counted}, labels: [function]}}
        timed: {{uprobe: {timed}, labels: [function], latency: }}
        results: {{uretprobe: "{program}:measures", sum: retval.as(long)}}
        spans: {{uprobe: "{program}:searches", latency: {{until: {{uretprobe: "{program}:measures"}}}}}}
        kept: {{uprobe: "{program}:halves", labels: [arg1]}}
        changed: {{uprobe: "{program}:halves", labels: [arg0]}}
        looping: {{uprobe: "{program}:halves", latency: }}
        endless: {{uprobe: "{program}:spins"}}
        escaping: {{uprobe: "{program}:escapes", latency: }}
        by_glob: {{uprobe: "{program}:s[ep]*", labels: [function]}}
    """)
    run(program)
    metrics = daemon.scrape()
    # `spins` ends by jumping to `exchanges`.
    calls = dict.fromkeys(("locked", "fills", "flags", "halves", "searches"), 20) | {"exchanges": 40}
    assert metrics.by("counted_total", "function") == calls, daemon.log
    returns = {"locked": 20, "dispatch": 36, "relays": 18, "measures": 20, "is_called_from_here": 20}
    assert metrics.by("timed_seconds_count", "function") == returns
    assert (metrics.value("results_total"), metrics.by("kept_total", "arg1")) == (80, {"7": 20})
    assert metrics.value("spans_seconds_count") == 20
    assert metrics.state("changed") == metrics.state("looping") == ("failed", "mismatch")
    assert metrics.state("endless") == metrics.state("escaping") == ("failed", "unsafe")
    assert metrics.by("by_glob_total", "function") == {"searches": 20} and skipped(metrics) == {"by_glob"}


def test_shared_code_is_refused_unless_all_its_names_are_targets(start, compiled, configure, tmp_path):
    program = compiled(FOLDED, "clang -O2 -ffunction-sections -fuse-ld=lld -Wl,--icf=all")
    probes = f"""
        one: {{uprobe: "{program}:put_negative"}}
        marker: {{usdt: "{program}:shop:closed"}}
        both: {{uprobe: ["{program}:put", "{program}:put_negative"], labels: [function]}}
        markers: {{usdt: "{program}:shop:*"}}
        some: {{uprobe: "{program}:put?*", labels: [function]}}
    """
    daemon = start(probes)
    run(program)
    metrics = daemon.scrape()
    assert metrics.state("one") == metrics.state("marker") == ("failed", "ambiguous")
    assert metrics.by("both_total", "function") == {"put|put_negative": 107} and metrics.value("markers_total") == 107
    assert metrics.by("some_total", "function") == {"puts_two": 7} and skipped(metrics) == {"some"}
    (tmp_path / "checked.yaml").write_text(configure(probes))
    reports = json.loads(cli("check", "--json", "--config", tmp_path / "checked.yaml").stdout)["probes"]
    [listed] = reports[-1]["skipped"]
    assert "put_negative has the very same code as put" in listed


@pytest.mark.parametrize("command", ["g++ -std=c++20 -O2 -fopenmp", "clang++ -std=c++20 -O2"])
def test_outlined_parts_are_no_calls(start, compiled, command):
    program = compiled(PARTS, command)
    daemon = start(f'calls: {{uprobe: "{program}:feed::*", labels: [function], sum: arg0.as(int)}}')
    run(program)
    assert daemon.scrape().by("calls_total", "function") == {"feed::download(int)": 50, "feed::spread(int)": 90}


def test_a_jump_table_of_cfi_and_its_function_count_as_one(start, compiled):
    options = "-O2 -flto=thin -fuse-ld=lld -fvisibility=hidden -fsanitize=cfi-icall -fno-sanitize-ignorelist"
    program = compiled(INLINED.replace("void charge", "__attribute__((noinline)) void charge"), f"clang {options}")
    assert "charge.cfi" in sh(f"nm {program}")
    daemon = start(f'charges: {{uprobe: "{program}:charge", latency: }}')
    run(program)
    assert daemon.scrape().value("charges_seconds_count") == 1000


@pytest.mark.parametrize("level", ["-O1", "-O2"])
def test_the_calls_that_a_wrapper_answers_itself_count(start, compiled, tmp_path, level):
    (tmp_path / "versions").write_text("V1 { global: parse; local: *; }; V2 { global: parse; } V1;")
    options = f"{level} -shared -fPIC -fno-semantic-interposition -Wl,--version-script=versions"
    library = compiled(WRAPPED, f"gcc {options}", "libparse.so")
    program = compiled(CALLS_WRAPPER, f"gcc {library}")
    daemon = start(f'parses: {{uprobe: "{library}:parse", labels: {{result: retval.as(int)}}}}')
    run(program)
    assert daemon.scrape().by("parses_total", "result") == {"-1": 40, "120": 60}, daemon.log


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_inlined_copies_are_counted_with_their_arguments_but_not_timed(start, compiled, compiler):
    program = compiled(INLINED, f"{compiler} -O2 -g -fno-unroll-loops")
    daemon = start(f"""
        charges: {{uprobe: "{program}:charge"}}
        cents: {{uprobe: "{program}:charge", sum: args.cents}}
        by_position: {{uprobe: "{program}:charge", sum: arg0}}
        refunds: {{uprobe: "{program}:refund"}}
        timed: {{uprobe: "{program}:charge", latency: }}
        body: {{uprobe: "{program}:charge+0", latency: }}
    """)
    run(program)
    metrics = daemon.scrape()
    totals = [metrics.value(f"{name}_total") for name in ("charges", "cents", "by_position", "refunds")]
    assert totals == [1000, sum(range(900)) + 100, sum(range(900)) + 100, 900], daemon.log
    assert metrics.state("timed") == ("failed", "mismatch") and metrics.value("body_seconds_count") == 100
    assert skipped(metrics) == {"charges", "cents", "by_position", "refunds"}


def test_code_that_is_hashed_gets_no_breakpoint(start, compiled):
    program = compiled(HASHED, "gcc -O0 -fno-toplevel-reorder")
    daemon = start(f'hashed: {{uprobe: "{program}:hashed"}}\nplain: {{uprobe: "{program}:plain"}}')
    run(program)
    assert daemon.scrape().state("hashed") == ("failed", "unsafe") and daemon.scrape().value("plain_total") == 1
