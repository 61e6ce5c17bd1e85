"""Arguments, results and variables by the types that a program's debug information gives them, and without any."""

import shutil

import pytest

from tests.support.daemon import cli, sh
from tests.support.workloads import SOURCES, run

ORDERS = """
orders:
  uprobe: PROGRAM:book
  filter: args.delta < 0
  labels: {kind: args.order.kind, city: args.order.to.city}
  sum: args.quantity
values:
  uprobe: PROGRAM:book
  filter: args.paid != 0, args.order.urgent == 1, args.order.kind == REFUND
  labels: [args.span.to, args.mark, args.total, args.order.change, args.order.code, global(settings).limit]
registers: {uprobe: "PROGRAM:book", filter: "arg3 < 0, retval < 0", labels: [arg3, arg6, retval]}
by_value:
  uprobe: PROGRAM:widen
  labels: [args.pair.left, args.pair.right, args.large.last, args.anything.as(address).zip]
results: {uretprobe: "PROGRAM:kind_of", labels: [retval]}
picked: {uprobe: "PROGRAM:pick", labels: [retval.to.zip]}
floats: {uprobe: "PROGRAM:book", sum: args.price}
misspelt: {uprobe: "PROGRAM:book", sum: args.quantiti}
"""
AS_DEBIAN_DOES = (
    "cp program twin && for each in program twin; do objcopy --only-keep-debug $each $each.debug; done"
    " && dwz -m shared.debug -M $PWD/shared.debug program.debug twin.debug"
    " && objcopy --compress-debug-sections program.debug"
    " && objcopy --strip-all --add-gnu-debuglink=program.debug program"
)


CHANGED = """
volatile long seen;
__attribute__((noinline)) int save(long n) { seen += n; return n % 4 ? -1 : 0; }
__attribute__((noinline)) static int ignored(long n) { seen ^= n; return n % 4 ? -1 : 0; }
__attribute__((noinline)) static int used(long n) { seen -= n; return n % 4 ? -1 : 0; }
__attribute__((noinline)) static void put(int unused, long length) { seen += length; }
__attribute__((noinline)) void reserve(long size, char *at, long n) { size += 16; seen += size + at[n]; seen ^= size; }
int (*volatile saving)(long) = save;
void (*volatile reserving)(long, char *, long) = reserve;
int main(int argc, char **argv)
{
    for (long i = 0; i < 100 * argc; i++)
        saving(i), ignored(i), seen += used(i), put(4096, i), reserving(100, *argv, 0);
}
"""


@pytest.fixture
def built(tmp_path):
    """Builds a workload with a command, and gives its path."""

    def build(source, command, afterwards="true"):
        sh(f"cd {tmp_path} && {command} -o program {SOURCES / source} && {afterwards}")
        return str(tmp_path / "program")

    return build


def only_series(metrics, name, *labels):
    [(values, count)] = metrics.by(f"{name}_total", *labels).items()
    return (*values, count) if len(labels) > 1 else (values, count)


@pytest.mark.parametrize(
    ("command", "afterwards"),
    [
        ("gcc -g -O0", "true"),
        ("gcc -g -O2", AS_DEBIAN_DOES),
        ("gcc -gdwarf-4 -O2 -flto -fcf-protection", "true"),
        ("clang -g -O0", "true"),
        ("clang -g -O2", "true"),
    ],
    ids=lambda text: text[:32],
)
def test_c(start, built, command, afterwards):
    program = built("orders.c", command, afterwards)
    daemon = start(ORDERS.replace("PROGRAM", program))
    run(program)
    metrics = daemon.scrape()
    orders = {("REFUND", "Oslo"): 75, ("VOID", "Oslo"): 15, ("SALE", "Oslo"): 135}
    assert metrics.by("orders_total", "kind", "city") == orders, daemon.log
    values = only_series(metrics, "values", "to", "mark", "total", "change", "code", "limit")
    assert values == ("9", "-5", "1", "-3", "ab", "-42", 5)
    assert only_series(metrics, "registers", "arg3", "arg6", "retval") == ("-1", "-5", "-1", 75)
    assert only_series(metrics, "by_value", "left", "right", "last", "zip") == ("-1", "2", "4", "150", 100)
    assert metrics.by("results_total", "retval") == {"REFUND": 25, "VOID": 5, "SALE": 70}
    assert metrics.by("picked_total", "zip") == {"150": 100}
    assert metrics.state("floats") == metrics.state("misspelt") == ("failed", "mismatch")
    assert "price is a double" in daemon.log and "did you mean args.quantity" in daemon.log


@pytest.mark.parametrize("command", ["g++ -g -O2", "clang++ -std=c++17 -g -O0"])
def test_cxx(start, built, command):
    program = built("carts.cc", command)
    daemon = start(f"""
        adds:
          uprobe: {program}:shop::Cart::add
          filter: args.size == Large, args.this.name ~ "a name*"
          labels: [args.item, args.note, args.copied, args.count, args.this.owner]
        made: {{uprobe: "{program}:shop::Cart::add", gauge: "global(shop::Cart::made)"}}
        doubled: {{uprobe: "{program}:shop::doubles", labels: {{before: args.number, after: exit(args.number)}}}}
        whole: {{uprobe: "{program}:shop::Cart::add", labels: [retval]}}
        cast: {{uprobe: "{program}:shop::Cart::add", labels: [arg1.as(shop::Cart).owner]}}
    """)
    run(program)
    metrics = daemon.scrape()
    assert metrics.state("adds") == ("attached", ""), daemon.log
    adds = only_series(metrics, "adds", "item", "note", "copied", "count", "owner")
    assert adds == ("pear", "ripe", "copy", "-1", "-7", 5) and metrics.value("made") == 12
    assert only_series(metrics, "doubled", "before", "after") == ("-7", "-14", 1)
    assert metrics.state("whole") == ("failed", "mismatch")
    assert metrics.by("cast_total", "owner") == {"-7": 20}


@pytest.mark.parametrize("level", [0, 3])
def test_rust(start, built, level):
    program = built("crates.rs", f"rustc -g -Copt-level={level}")
    daemon = start(f"""
        packs:
          uprobe: {program}:crates::pack
          filter: args.size == Large, retval < 0
          labels: [args.item, args.into.label, args.into.weight, args.into.size, args.count]
    """)
    run(program)
    assert daemon.scrape().state("packs") == ("attached", ""), daemon.log
    packs = only_series(daemon.scrape(), "packs", "item", "label", "weight", "size", "count")
    assert packs == ("pear", "north", "-9", "Large", "-2", 5)


@pytest.mark.parametrize("options", ["", "'-gcflags=-N -l'"])
def test_go(start, built, options):
    program = built("parcels.go", f"GOCACHE={SOURCES.parents[1]}/build/go-cache go build {options}")
    daemon = start(f"""
        sends:
          uprobe: {program}:main.(*Parcel).Send
          filter: retval < 0, retval[1] == 0, arg5 == -2
          labels: [args.city, args.span.To, args.count, args.parcel.Label, global(main.Sent).Weight]
        weighs: {{uprobe: "{program}:main.weigh", labels: [retval]}}
        names: {{uprobe: "{program}:main.name", labels: {{plain: retval, decoded: str(retval)}}}}
    """)
    run(program)
    assert daemon.scrape().state("sends") == ("attached", ""), daemon.log
    assert only_series(daemon.scrape(), "weighs", "retval") == ("-4", 1)
    assert only_series(daemon.scrape(), "names", "plain", "decoded") == ("north", "north", 1)
    assert only_series(daemon.scrape(), "sends", "city", "To", "count", "Label", "Weight") == (
        ("OSLO", "-9", "-2", "nnn", "-3", 20)
    )


@pytest.mark.parametrize("command", ["clang -g -O2", "clang -g -O0", "gcc -g -O2 -flto"])
def test_what_the_compiler_has_dropped_or_changed_is_right_or_refused(start, built, tmp_path, command):
    (tmp_path / "changed.c").write_text(CHANGED)
    program = built(tmp_path / "changed.c", command)
    daemon = start(f"""
        saves: {{uprobe: "{program}:save", filter: retval < 0}}
        sizes: {{uprobe: "{program}:reserve", sum: args.size}}
        lengths: {{uprobe: "{program}:put", sum: args.length}}
        used: {{uprobe: "{program}:used", filter: retval < 0}}
        ignored: {{uprobe: "{program}:ignored", filter: retval < 0}}
        first: {{uprobe: "{program}:put", sum: arg0}}
    """)
    run(program)
    metrics = daemon.scrape()
    right = {"saves": 75, "sizes": 10000, "lengths": 4950, "used": 75, "ignored": 75, "first": 409600}
    refused = set() if "-O0" in command else {"ignored", "first"}
    assert {name for name in right if metrics.state(name) == ("failed", "mismatch")} == refused, daemon.log
    assert all(metrics.value(f"{name}_total") == right[name] for name in right.keys() - refused)


def test_without_types_a_doubtful_number_is_refused_or_booked(start, built):
    program = built("orders.c", "gcc -O2")
    daemon = start(f"""
        sign: {{uprobe: "{program}:book", filter: retval < 0}}
        minus_one: {{uprobe: "{program}:book", filter: arg3 == -1}}
        named: {{uprobe: "{program}:book", filter: args.delta > 0}}
        cast: {{uprobe: "{program}:book", filter: retval.as(int) < 0}}
        summed: {{uprobe: "{program}:book", sum: retval + 2}}
        ordered: {{uprobe: "{program}:book", filter: retval > 0}}
    """)
    run(program)
    metrics = daemon.scrape()
    assert {metrics.state(name) for name in ("sign", "minus_one", "named")} == {("failed", "mismatch")}
    assert "write retval.as(int)" in daemon.log and "install the debug symbols" in daemon.log
    assert [metrics.value(f"{name}_total") for name in ("cast", "summed", "ordered")] == [75, 75, 25]
    assert metrics.books("summed") == metrics.books("ordered") == {"hits": 100, "recorded": 25, "untyped": 75}


def test_sites_with_different_types_or_none_share_a_probe(start, built, tmp_path):
    for folder, options in (("typed", "-g"), ("untyped", "")):
        (tmp_path / folder).mkdir()
        shutil.move(built("orders.c", f"gcc -O2 {options}"), tmp_path / folder)
    daemon = start(f"""
        both: {{uprobe: "{tmp_path}/*/program:book", filter: arg0 > 6, labels: [arg1], sum: arg0}}
        some: {{uprobe: "{tmp_path}/typed/program:[bkp]*", labels: [function, args.order.code]}}
        lacking: {{uprobe: "{tmp_path}/typed/program:[bk]*", sum: args.quantity}}
    """)
    run(tmp_path / "typed/program"), run(tmp_path / "untyped/program")
    metrics = daemon.scrape()
    assert metrics.by("both_total", "arg1") == {"9": 1400}, daemon.log
    assert metrics.by("some_total", "function") == {"book": 100, "kind_of": 100, "pick": 100}
    assert metrics.value("lacking_total") == 300
    gaps = metrics.by("probe_gaps_total", "probe", "reason")
    assert {probe for (probe, reason), count in gaps.items() if count and reason == "skipped"} == {"lacking"}


def test_list_shows_signatures(built):
    listed = cli("list", f"uprobe:{built('orders.c', 'gcc -g -O2')}:*").stdout
    assert "  order_t *pick(order_t *order)\n" in listed and "  enum kind kind_of(order_t *order)\n" in listed
    assert "  libstdcxx:throw(u64 arg0, u64 arg1)\n" in cli("list", "usdt:libstdc++:*").stdout


@pytest.mark.parametrize("command", ["gcc -O1", "gcc -O1 -fuse-ld=lld -no-pie"])
def test_usym_names_variables(start, built, command):
    program = built("orders.c", command)
    daemon = start(f'locks: {{uprobe: "{program}:lock", labels: {{lock: usym(arg0)}}}}')
    run(program)
    assert daemon.scrape().by("locks_total", "lock") == {"seen": 2, "settings": 1, "[unknown]": 1}
