"""Programs in C++, Go and Rust, and USDT probes as compilers leave them. No program may notice its probes."""

import shutil
import subprocess

import pytest

from tests.support import languages
from tests.support.workloads import build, paused, run


@pytest.fixture
def program(tmp_path):
    """Gives a copy of a workload, built with these further options."""
    return lambda name, *options: str(shutil.copy(build(name, options=options), tmp_path))


@pytest.mark.parametrize("options", [(), ("-O0",), ("-Os", "-fno-plt", "-fcf-protection"), ("-static",)], ids=str)
def test_cxx_is_timed_while_it_throws(start, program, options):
    thrower = program("thrower", *options)
    daemon = start(languages.THROWER_PROBES.replace("THROWER", thrower))
    assert languages.wrong(languages.thrower_counts(daemon, thrower)) == {}, daemon.log


def test_a_call_that_unwinds_is_booked_as_lost(start, program):
    thrower = program("thrower")
    daemon = start(f'parses: {{uprobe: "{thrower}:shop::parse", latency: {{timeout: 4s}}}}')
    run(thrower)
    metrics = daemon.wait(lambda metrics: not metrics.value("probe_pending_calls"))
    assert metrics.books("parses") == {"hits": 100, "recorded": 90, "missed_return": 10}


def test_what_cannot_be_timed_safely_needs_an_opt_in(start, program):
    thrower = program("thrower")
    daemon = start(f"""
        refused: {{uprobe: "{thrower}:shop::delegates", latency: }}
        allowed: {{uprobe: "{thrower}:shop::delegates", latency: , unsafe_returns: true}}
        alone: {{uprobe: "{thrower}:shop::parse", latency: {{until: {{uretprobe: "{thrower}:shop::forwards"}}}}}}
    """)
    run(thrower)
    metrics = daemon.scrape()
    assert metrics.state("refused") == metrics.state("alone") == ("failed", "unsafe")
    assert "jumping through a pointer" in daemon.log and "unsafe_returns: true" in daemon.log
    assert metrics.value("allowed_seconds_count") == 100


def test_an_exception_passes_through_a_timed_function_of_the_c_library(start, program, tmp_path):
    libc = shutil.copy(subprocess.getoutput("gcc -print-file-name=libc.so.6"), tmp_path)
    names = ("qsort", "swapcontext", "getcontext", "malloc", "free", "__libc_start_main")
    daemon = start(f"timed: {{uprobe: {[f'{libc}:{name}' for name in names]}, labels: [function], latency: }}")
    entered, returned = languages.own_counts(run(program("thrower"), env={"LD_LIBRARY_PATH": str(tmp_path)}))
    assert (entered["qsort"], returned["qsort"]) == (2, 1)
    timed = daemon.scrape().by("timed_seconds_count", "function")
    assert (timed["qsort"], timed["getcontext"]) == (1, 1) and timed["malloc"] > timed["free"] >= 75


@pytest.mark.parametrize(
    "options", [(), ("-ldflags=-s -w",), ("-buildmode=pie", "-ldflags=-s -w -linkmode=external")], ids=str
)
def test_go_is_timed_while_it_grows_stacks_and_panics(start, program, options):
    gopher = program("gopher", *options)
    probes = languages.GOPHER_PROBES.replace("GOPHER", gopher)
    is_stripped = bool(options)
    # Stripping leaves the names of functions, but not those of variables.
    daemon = start(probes.replace("global(main.served).as(s64)", "0 + 12345") if is_stripped else probes)
    assert languages.wrong(languages.gopher_counts(daemon, gopher)) == {}, daemon.log


def test_go_survives_the_timing_of_its_runtime(start, program):
    gopher = program("gopher")
    names = ("newstack", "copystack", "gopanic", "gorecover", "newproc", "mallocgc", "schedule", "sigtrampgo")
    daemon = start(f"""
        inside: {{uprobe: {[f"{gopher}:runtime.{name}" for name in names]}, labels: [function], latency: }}
        assembly: {{uprobe: "{gopher}:runtime.systemstack", latency: , unsafe_returns: true}}
        leaf: {{uprobe: "{gopher}:runtime.memmove", latency: }}
    """)
    run(gopher)
    metrics = daemon.scrape()
    assert metrics.value("inside_seconds_count", function="runtime.gorecover") == 40
    assert metrics.value("inside_seconds_count", function="runtime.copystack") >= 40
    assert metrics.state("assembly") == ("failed", "unsupported")
    assert metrics.value("leaf_seconds_count") == metrics.value("probe_hits_total", probe="leaf") > 0


@pytest.mark.parametrize("options", [(), ("-Csymbol-mangling-version=v0",)], ids=str)
def test_rust_is_timed_while_it_panics(start, program, options):
    crab = program("crab", *options)
    unprobed = run(crab)
    daemon = start(f"""
        everything: {{uprobe: "{crab}:crab::*", latency: }}
        parses: {{uprobe: "{crab}:crab::shop::parse", labels: [function], latency: }}
        adds: {{uprobe: "{crab}:crab::shop::Cart::add", labels: {{name: "str(arg1, arg2)"}}}}
        generics: {{uprobe: "{crab}:crab::shop::shown", latency: }}
    """)
    assert run(crab) == unprobed
    metrics = daemon.scrape()
    assert metrics.by("parses_seconds_count", "function") == {"crab::shop::parse": 90}, daemon.log
    assert metrics.by("adds_total", "name") == {"pear": 50, "pearp": 50}
    assert metrics.value("generics_seconds_count") == 200
    assert metrics.value("everything_seconds_count") >= 390


@pytest.mark.parametrize("options", [("-O0",), ("-O2",), ("-O2", "-fno-pie", "-no-pie")], ids=str)
def test_usdt_arguments(start, program, options):
    markers = program("markers", *options)
    daemon = start(
        f"{languages.MARKER_PROBES}real: {{usdt: MARKERS:other:real, sum: arg0}}".replace("MARKERS", markers)
    )
    assert languages.wrong(languages.marker_counts(daemon, markers)) == {}, daemon.log
    assert daemon.scrape().state("real") == ("failed", "mismatch")
    assert "of other:real: it is a floating-point number" in daemon.log


def test_c_survives_a_signal_on_another_stack_and_recurses_past_the_kernels_limit(start, program):
    signals = program("signals")
    names = ("interrupted", "in_handler", "descend")
    daemon = start(f"timed: {{uprobe: {[f'{signals}:{name}' for name in names]}, labels: [function], latency: }}")
    assert run(signals) == "10 200\n"
    assert daemon.scrape().by("timed_seconds_count", "function") == {
        "interrupted": 10,
        "in_handler": 10,
        "descend": 200,
    }


def test_a_semaphore_that_the_kernel_would_miss_is_refused_but_for_a_running_process(start, program):
    packed = program("target", "-fuse-ld=lld")
    separate = shutil.copy(build("target", options=("-fuse-ld=lld", "-Wl,-z,separate-loadable-segments")), packed + "2")
    with paused(packed, "wait", "note", 1) as running:
        daemon = start(f"""
            packed: {{usdt: {packed}:target:note}}
            running: {{usdt: {packed}:target:note, only: {{pid: {running.pid}}}}}
            separate: {{usdt: {separate}:target:note}}
        """)
    run(separate, "note", 1)
    metrics = daemon.scrape()
    assert metrics.value("separate_total") == metrics.value("running_total") == 1
    assert metrics.state("packed") == ("failed", "unsupported") and "would count 0" in daemon.log
