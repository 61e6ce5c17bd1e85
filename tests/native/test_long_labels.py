"""Labels keep 255 bytes, and one that was cut ends in an ellipsis."""

import json
import random
from collections import Counter

from tests.support.workloads import run


def label(text, most=255):
    """A text as a label shows it: whole, or with the whole characters among its first bytes and an ellipsis."""
    raw = text.encode()
    return text if len(raw) <= most else raw[:most].decode(errors="ignore") + "…"


def call_with(target, texts):
    run(target, *(word for text in texts for word in ("text", text)))


def test_every_kind_of_string_is_whole_or_marked(engine, configure, scrape, target):
    rng = random.Random(23)
    lengths = [*range(72), *range(248, 260), 96, 128, 224, 1022, 1023, 1024, 2000]
    texts = ["x" * length + ending for length in lengths for ending in ("", "a", "b", "é", "€", "😀")]
    texts = rng.sample(texts * 2, 2 * len(texts))
    probes = {
        "plain": ("labels: {s: str(arg0)}", label),
        "saved": ("labels: {s: str(arg0)}, sum: retval & 0 | 1", label),
        "second": ("labels: {a: str(arg0), b: pid, s: str(arg0)}", label),
        "counted": ("labels: {s: 'str(arg0, 256)'}", label),
        "chosen": ("labels: {s: 'str(arg0) if pid > 0 else comm'}", label),
        "small": ("labels: {s: {value: str(arg0), size: 15}}", lambda text: label(text, 15)),
        "large": ("labels: {s: {value: str(arg0), size: 1023}}", lambda text: label(text, 1023)),
        "mapped": (
            "labels: {s: {value: str(arg0), map: {xa: one, %s: edge}}}" % ("x" * 40),
            lambda text: {"xa": "one", "x" * 40: "edge"}.get(text) or label(text),
        ),
    }
    engine.apply(configure("\n".join(f'{name}: {{uprobe: "TARGET:text", {own}}}' for name, (own, _) in probes.items())))
    call_with(target, texts)
    metrics = scrape()
    for name, (_, shown) in probes.items():
        assert metrics.by(f"{name}_total", "s") == Counter(map(shown, texts)), name
    assert metrics.value("probe_labels_cut_total", probe="plain") == sum(len(text.encode()) > 255 for text in texts)


def test_a_path_and_arguments_are_marked(engine, configure, scrape, target, tmp_path):
    engine.apply(configure('p: {uprobe: "TARGET:vector", labels: {s: argv(arg0)}}'))
    words = ["y" * 250, "y" * 251, "y" * 249 + "é"]
    for word in words:
        run(target, "vector", "name", word)
    assert scrape().by("p_total", "s") == {label(f"name {word}"): 1 for word in words}

    deep = tmp_path / ("d" * 250) / "target"
    deep.parent.mkdir()
    deep.hardlink_to(target)
    engine.apply(configure('p: {uprobe: "TARGET:call", labels: {s: path(task.mm.exe_file)}}'))
    run(deep, "count", 1)
    assert scrape().by("p_total", "s") == {label(str(deep)): 1}


def test_profiles_and_exemplars_have_the_mark(engine, configure, target):
    histogram = "{value: 1, buckets: [5], exemplar: {e: {value: str(arg0), size: 15}, whole: str(arg0 + 200)}}"
    engine.apply(
        configure(f'p: {{uprobe: "TARGET:text", labels: {{s: str(arg0)}}, histogram: {histogram}, profile: [user]}}')
    )
    call_with(target, ["x" * 300, "x" * 300 + "y" * 5, "x" * 255])
    assert {labels for labels, _ in engine.profile("p").weights()} == {("x" * 255 + "…",), ("x" * 255,)}
    [family] = (family for family in engine.snapshot().all_families() if family.exemplars)
    assert {exemplar.labels for exemplar in family.exemplars.values()} == {
        (("e", "x" * 15 + "…"), ("whole", "x" * 100 + "y" * 5)),
        (("e", "x" * 15 + "…"), ("whole", "x" * 55)),
    }


def test_the_most_strings_load(engine, configure, scrape, target):
    labels = {f"s{n}": f"str(arg0 + {n})" for n in range(16)}
    engine.apply(configure(json.dumps({"p": {"uprobe": "TARGET:text", "labels": labels, "latency": {}}})))
    call_with(target, ["x" * 270])
    assert scrape().by("p_seconds_count", "s14", "s15") == {("x" * 255 + "…", "x" * 255): 1}
