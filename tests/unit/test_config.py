"""Reading configurations, good and bad."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfbpfd.base.errors import ConfigError
from perfbpfd.probes import catalog
from perfbpfd.probes.config.load import load, load_text
from perfbpfd.probes.config.measure import OPTIONS as MEASURE_OPTIONS
from perfbpfd.probes.config.probe import OPTIONS
from perfbpfd.probes.config.top_level import TOP_OPTIONS
from tests.support.daemon import cli

CLEAN = """probes:
  sizes:
    kprobe: vfs_write
    help: größe
    max_series: 10
    histogram: {value: arg2, buckets: [1, 2]}
"""


def problems_of(text):
    with pytest.raises(ConfigError) as raised:
        load_text(text, "f.yaml")
    return [str(problem) for problem in raised.value.problems]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-be"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("10", '"10"').replace("[1, 2]", "['1', 2.0]").encode(),
        f"---\n{CLEAN}...\n---\n".encode(),
        CLEAN.replace("kprobe: vfs_write", "<<: {kprobe: vfs_write, max_series: 3}").encode(),
    ],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, content):
    (tmp_path / "probes.yml").write_bytes(content)
    assert load(tmp_path) == load_text(CLEAN)


def test_all_problems_are_listed_at_once_with_exit_2(tmp_path):
    path = tmp_path / "bad.yaml"
    path.write_text("""listn: 1
probes:
  a:
    kprobe: f
    kprobe: g
    max_series: many
    labels: {le: pid}
  b: {kprob: f}
  c: {kprobe: f, histogram: arg0}
  c_count: {kprobe: f, gauge: arg0}
  probe_x: {tracepoint: "a:b", sum: retval}
""")
    done = cli("check", "--offline", "--config", path)
    assert done.returncode == 2
    lines = [line.removeprefix(f"{path}:") for line in done.stderr.splitlines() if not line.startswith(" ")]
    assert [int(line.partition(":")[0]) for line in lines] == [1, 5, 6, 7, 8, 10, 11, 11]
    for words in (
        "did you mean listen?",
        "also on line 4",
        "expected a whole number",
        "reserved",
        "did you mean kprobe",
        "collides",
    ):
        assert words in done.stderr


@pytest.mark.parametrize(
    ("probe", "words"),
    [
        ("{}", "it has no source"),
        ("{kprobe: f, syscall: g}", "both sources"),
        ("{kprobe: f, sum: arg0, gauge: arg0}", "both measures"),
        ("{kprobe: f, histogram: {value: arg0, buckets: [2, 1]}}", "do not rise"),
        ("{kprobe: f, histogram: {value: arg0, buckets: [1ms]}}", "no unit of time"),
        ("{kprobe: f, histogram: {buckets: [1]}}", '"value" is missing'),
        ("{kprobe: f, labels: [pid, pid]}", "repeated"),
        ("{kprobe: f, labels: {__x: pid}}", "reserved"),
        ("{kprobe: f, labels: [stack]}", "only for events"),
        ("{kprobe: f, labels: [period]}", "a kprobe cannot supply period"),
        ("{kprobe: f+4, latency: }", "has no return"),
        ("{rawtracepoint: f, latency: }", "until"),
        ("{kprobe: f, outermost: true, latency: {until: {kprobe: g}}}", "does not go with `until`"),
        ("{rawtracepoint: f, outermost: true}", "no calls that could nest"),
        ("{kprobe: f, outermost: {per: retval}}", "not known yet"),
        ("{kprobe: f, latency: {key: arg0}}", "needs `until`"),
        ("{kprobe: f, latency: {until: {kprobe: g, key: arg0}}}", "different numbers of parts"),
        ('{uprobe: "lib/c:malloc"}', "/absolute/path:function"),
        ('{kprobe: "f();"}', "expected a function"),
        ("{kprobe: *_sync}", "quote a value"),
        ("{kprobe: f, filter: pid > 1, uid == 0}", "quote the whole filter"),
        ("{kprobe: f, ring_pages: 3}", "power of two"),
        ("{perf_event: {event: cpu-clock, period: 1, frequency: 1}}", "not both"),
        ("{program: {file: missing.c, attach: {f: {kprobe: g}}}}", "cannot read it"),
    ],
)
def test_a_problem_has_its_line_and_cause(probe, words):
    [problem] = problems_of(f"probes:\n  p: {probe}\n")
    assert problem.startswith("f.yaml:2: ") and words in problem


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("probes: " + "[" * 40 + "]" * 40, "nested more than 32"),
        ("probes: " + "[" * 100_000, "nest"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases expanded"),
        ("a: &a [*a]", "no such anchor"),
        ("probes:\n" + "".join(f"  p{n}: {{kprobe: f}}\n" for n in range(513)), "the limit is 512"),
        ("probes: {p: {kprobe: [" + "f," * 513 + "]}}", "from 1 to 512"),
    ],
    ids=range(6),
)
def test_limits(text, words):
    assert words in problems_of(text)[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("event_log: STDOUT", "did you mean stdout?"),
        ("# cut short", "is empty"),
        ("listen:\xa0x\nprobes: {}", "no-break space"),
        ("```yaml\nprobes: {}\n```", "remove the lines of ```"),
    ],
)
def test_slips_are_not_taken_at_their_word(text, words):
    assert words in problems_of(text)[0]


def test_an_endless_file_is_refused():
    with pytest.raises(ConfigError, match="larger than 1 MiB"):
        load("/dev/zero")


def test_a_folder_is_merged_but_nothing_may_repeat(tmp_path):
    (tmp_path / "a.yaml").write_text("listen: :1\nweb_config_file: web.yml\nprobes: {a: {kprobe: f}}")
    (tmp_path / "b.yaml").write_text("include: forks\nprobes: {b: {kprobe: f}}")
    (tmp_path / "web.yml").write_text("basic_auth_users: {}")
    assert [spec.name for spec in load(tmp_path).probes] == ["forks", "a", "b"]
    (tmp_path / "c.yaml").write_text("listen: :2\nprobes: {a: {kprobe: f}}")
    with pytest.raises(ConfigError, match=r'(?s)listen is repeated.*"a" is repeated'):
        load(tmp_path)


def test_a_bundled_probe_is_overridden_option_by_option():
    [plain] = load_text("include: [oom_kills]").probes
    [changed] = load_text("include: [oom_kills]\nprobes: {oom_kills: {fentry: f, events: null, max_series: 7}}").probes
    assert (changed.hook_text, changed.events, changed.max_series, changed.labels) == ("fentry f", (), 7, plain.labels)


def test_the_default_set_has_no_hot_probe():
    assert [(spec.name, spec.hot) for spec in load_text("include: default").probes] == [
        (name, False) for name in catalog.DEFAULT
    ]


KEYS = st.sampled_from(
    [*TOP_OPTIONS, *OPTIONS, *MEASURE_OPTIONS, "any", "map", "file", "attach", "event", "<<", "1..2"]
)
LEAVES = (
    st.none()
    | st.sampled_from(("pid", "f", "1", "1ms", "a:b", "/", "retval", "cpu-clock", "forks"))
    | st.text(max_size=4)
)
TREES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))


@settings(max_examples=500)
@given(TREES, st.dictionaries(KEYS, TREES, max_size=2), st.text(max_size=20))
def test_any_input_gives_a_config_or_clean_problems(tree, options, text):
    for content in (json.dumps(tree), json.dumps({"probes": {"p": {"kprobe": "f", **options}}}), text):
        with contextlib.suppress(ConfigError):
            assert len(load_text(content).probes) <= 6


def test_owner_labels_take_the_place_of_unit_in_every_bundled_probe():
    def labels(top):
        specs = load_text(f"{top}\ninclude: {list(catalog.bundled())}").probes
        return {spec.name: [(label.name, str(label.value)) for label in spec.labels] for spec in specs}

    owners = ("namespace", "pod", "container")
    assert labels(f"owner_labels: {list(owners)}") == {
        probe: [
            changed
            for name, value in pairs
            for changed in (
                [(each, value.replace("unit", each)) for each in owners] if name == "unit" else [(name, value)]
            )
        ]
        for probe, pairs in labels("").items()
    }
    [_, taken] = load_text("owner_labels: [pod]\ninclude: [preemption_wait]").probes[0].metrics
    assert [(label.name, str(label.value)) for label in taken.labels] == [
        ("by_pod", "(pod(args.next) if throttled(args.prev) == 0 else pod(args.prev))")
    ]
    assert ("pod", "pod(args.sk)") in labels("owner_labels: pod")["tcp_retransmits"]
    [own] = load_text("owner_labels: [pod]\ninclude: [forks]\nprobes: {forks: {labels: [unit]}}").probes
    assert [label.name for label in own.labels] == ["unit"]
