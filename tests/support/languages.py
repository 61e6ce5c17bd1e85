"""Probes on the workloads in C++ and Go and on that with USDT probes, beside the numbers that each must show.

The native tier runs them here, and the matrix on every platform.
"""

from tests.support.counts import Between, Count
from tests.support.workloads import run

THROWER_PROBES = """
timed: {uprobe: "THROWER:shop::*", labels: [function], latency: {buckets: [1s]}}
entries: {uprobe: "THROWER:shop::*", labels: [function]}
results: {uretprobe: "THROWER:shop::recovers", labels: {result: retval.as(int)}}
adds: {uprobe: "THROWER:shop::Cart::add", labels: [function]}
text_adds: {uprobe: "THROWER:shop::Cart::add(char const*)", labels: {text: str(arg1), stock: global(shop::stock).as(int)}}
templates: {uprobe: ["THROWER:shop::larger", "THROWER:shop::named"], labels: [function]}
one_template: {uprobe: "THROWER:shop::larger<double>"}
lives: {uprobe: ["THROWER:shop::Cart::Cart", "THROWER:shop::Cart::~Cart"], labels: [function]}
"""  # noqa: E501
GOPHER_PROBES = """
go_timed: {uprobe: "GOPHER:main.*", labels: [function], latency: {buckets: [10s]}}
writes: {uprobe: "GOPHER:main.(*Conn).Write", labels: {text: str(arg1), times: arg3}}
written: {uretprobe: "GOPHER:main.(*Conn).Write", filter: 'retval[1] == 0, str(arg1) ~ "ab*"', sum: retval}
greetings: {uprobe: "GOPHER:main.greeting", labels: {text: str(retval), served: global(main.served).as(s64)}}
generics: {uprobe: "GOPHER:main.First"}
spans: {uprobe: "GOPHER:main.naps", latency: {until: {uprobe: "GOPHER:main.recovers"}}}
"""
MARKER_PROBES = """
values: {usdt: "MARKERS:markers:*", labels: [function, arg0]}
addresses: {usdt: "MARKERS:other:address", labels: {value: "arg0.as(s64 *)[0]"}}
twelve: {usdt: "MARKERS:other:twelve", labels: [arg2, arg6, arg11]}
"""
MARKER_VALUES = {
    "indexed_30": 30, "global_20": 20, "member_minus_2": -2, "thread_43": 43, "thread_indexed_7": 7, "row_3": 3,
    "byte_minus_2": -2, "zero_0": 0,
}  # fmt: skip


def wrong(counts):
    """The shown and the true numbers of each probe whose two differ."""
    return {probe: (count.shown, count.true) for probe, count in counts.items() if count.true != count.shown}


def _by_plain_name(counts, names):
    """The counts of these functions in the namespace shop, whatever their parameters and types."""
    sums = dict.fromkeys(names, 0)
    for function, count in counts.items():
        name = function.removeprefix("shop::").partition("(")[0].partition("<")[0]
        if name in sums:
            sums[name] += count
    return sums


def own_counts(output):
    """From what thrower.cc prints: how often each function was entered, and how often it returned."""
    rows = [line.split() for line in output.splitlines()]
    return tuple({row[0]: int(row[column]) for row in rows} for column in (1, 2))


def thrower_counts(daemon, program):
    entered, returned = own_counts(run(program))
    del entered["qsort"], returned["qsort"]
    metrics = daemon.scrape()
    return {
        "timed": Count(_by_plain_name(metrics.by("timed_seconds_count", "function"), returned), returned),
        "entries": Count(_by_plain_name(metrics.by("entries_total", "function"), entered), entered),
        "results": Count(metrics.by("results_total", "result"), {"-1": 50, "1": 50}),
        "adds": Count(
            metrics.by("adds_total", "function"), {"shop::Cart::add(int)": 100, "shop::Cart::add(char const*)": 200}
        ),
        "text_adds": Count(metrics.by("text_adds_total", "text", "stock"), {("x", "77"): 100, ("y", "77"): 100}),
        "templates": Count(
            metrics.by("templates_total", "function"),
            dict.fromkeys(
                ("shop::larger<int>(int, int)", "shop::larger<double>(double, double)", "shop::named(int)"), 100
            ),
        ),
        "one_template": Count(metrics.value("one_template_total"), 100),
        "lives": Count(metrics.by("lives_total", "function"), {"shop::Cart::Cart()": 100, "shop::Cart::~Cart()": 100}),
    }


def gopher_counts(daemon, program):
    napped = int(run(program)) / 1e9
    metrics = daemon.scrape()
    timed = metrics.by("go_timed_seconds_count", "function")
    returned = {"grows": 200, "fill": 160, "naps": 40, "panics": 30, "recovers": 40, "Size.Area": 40, "main": 1}
    shown = {name: timed.get(f"main.{name}") for name in returned}
    shown["wrapper"], shown["seconds"] = (
        timed.get("main.(*Size).Area"),
        metrics.value("go_timed_seconds_sum", function="main.naps"),
    )
    writes = {("ab", "1"): 10, ("abc", "2"): 10, ("ab", "3"): 10, ("abc", "4"): 10}
    return {
        "go_timed": Count(shown, returned | {"wrapper": None, "seconds": Between(40 * 0.02, napped)}),
        "writes": Count(metrics.by("writes_total", "text", "times"), writes),
        "written": Count(metrics.value("written_total"), 10 * (2 * 1 + 3 * 2 + 2 * 3)),
        "greetings": Count(metrics.by("greetings_total", "text", "served"), {("hello", "12345"): 40}),
        "generics": Count(metrics.value("generics_total"), 80),
        "spans": Count(metrics.value("spans_seconds_count"), 40),
    }


def marker_counts(daemon, program):
    run(program)
    metrics = daemon.scrape()
    values = {(f"markers:{name}", str(value)): 1 for name, value in MARKER_VALUES.items()}
    return {
        "values": Count(metrics.by("values_total", "function", "arg0"), values),
        "addresses": Count(metrics.by("addresses_total", "value"), {"40": 1}),
        "twelve": Count(metrics.by("twelve_total", "arg2", "arg6", "arg11"), {("2", "6", "11"): 1}),
    }
