"""Our templates against prometheus-client's own output."""

import itertools
from fractions import Fraction
from types import SimpleNamespace

import prometheus_client
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import core, parser
from prometheus_client.openmetrics import exposition as open_exposition
from prometheus_client.openmetrics import parser as open_parser

from perfbpfd.base.text import from_c
from perfbpfd.outputs.export.exposition import Exposition
from perfbpfd.outputs.export.family import Exemplar, Family
from perfbpfd.outputs.export.negotiation import NativeLayout, ScrapeFormat, native_layout, negotiate
from perfbpfd.outputs.export.protobuf_format import ProtobufFormat
from perfbpfd.outputs.export.snapshot import Snapshot
from perfbpfd.outputs.export.text_format import TextFormat, library_lines

TEXTS = (st.binary(max_size=8) | st.text('"\\\n%{},= a', max_size=6).map(str.encode)).map(from_c)
BOUNDS = (Fraction(1, 10**6), Fraction(1), Fraction(2**20))
SERIES = st.dictionaries(
    st.tuples(TEXTS, TEXTS), st.lists(st.integers(0, 2**50), min_size=5, max_size=5), min_size=1, max_size=4
)
SHARED = TextFormat()


def by_the_library(type_, name, help_, series):
    kinds = {
        "counter": core.CounterMetricFamily,
        "gauge": core.GaugeMetricFamily,
        "histogram": core.HistogramMetricFamily,
    }
    family = kinds[type_](name, help_, labels=["a", "b"])
    for labels, numbers in series.items():
        if type_ == "histogram":
            buckets = zip(("1e-06", "1.0", "1.048576e+06", "+Inf"), itertools.accumulate(numbers), strict=False)
            family.add_metric(labels, list(buckets), numbers[4] / 1000)
        else:
            family.add_metric(labels, numbers[0] / 1000)
    return SimpleNamespace(collect=lambda: [family])


@pytest.mark.parametrize("open_metrics", [False, True])
@given(type_=st.sampled_from(("counter", "gauge", "histogram")), help_=TEXTS, series=SERIES)
def test_templates_equal_the_library(open_metrics, type_, help_, series):
    name, help_ = "m_total" if type_ == "counter" else "m", f"<{help_}>"
    columns = list(zip(*series.values(), strict=True))[: 5 if type_ == "histogram" else 1]
    family = Family(
        name, type_, help_, ("a", "b"), tuple(series), columns, Fraction(1, 1000), BOUNDS * (type_ == "histogram")
    )
    ours = SHARED.families([family], open_metrics) + "# EOF\n" * open_metrics
    theirs = (open_exposition if open_metrics else prometheus_client).generate_latest(
        by_the_library(type_, name, help_, series)
    )
    parse = (open_parser if open_metrics else parser).text_string_to_metric_families
    assert list(parse(ours)) == list(parse(theirs.decode()))


@pytest.mark.parametrize("format_", ScrapeFormat)
@given(scrapes=st.lists(st.lists(st.sampled_from(("a", "%s", "é\n", "longer")), unique=True), max_size=6))
def test_a_template_follows_series_that_come_go_and_move(format_, scrapes):
    def render(renderer, values):
        numbers = [len(value) for value in values]
        family = Family("m_total", "counter", "", ("a",), tuple((value,) for value in values), [numbers])
        arguments = () if format_ is ScrapeFormat.PROTOBUF else (format_ is ScrapeFormat.OPEN_METRICS,)
        return renderer.families([family], *arguments)

    new_renderer = ProtobufFormat if format_ is ScrapeFormat.PROTOBUF else TextFormat
    kept = new_renderer()
    for values in scrapes:
        assert render(kept, values) == render(new_renderer(), values)


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ('"' * 62 + "x", '\\"' * 62 + "x"),
        ('"' * 63, '\\"' * 62 + "…"),
        ("x" + "\\\n" * 100, "x" + "\\\\\\n" * 30 + "\\\\…"),
    ],
)
def test_an_exemplar_has_at_most_128_characters_with_its_backslashes(value, written):
    exemplars = {((), 0): Exemplar(1.0, 1, (("sql", value),))}
    family = Family("m", "histogram", "h", (), ((),), [[1], [0], [1]], bounds=(Fraction(1),), exemplars=exemplars)
    assert f' # {{sql="{written}"}} 1 1.000\n' in SHARED.families([family], True)


@pytest.mark.parametrize("open_metrics", [False, True])
def test_a_histogram_without_a_sum_is_valid_and_has_its_count(open_metrics):
    family = Family("m", "histogram", "h", ("a",), (("x",),), [[1], [2]], Fraction(1, 1000), (Fraction(1),))
    text = SHARED.families([family], open_metrics) + "# EOF\n" * open_metrics
    parsed = (open_parser if open_metrics else parser).text_string_to_metric_families(text)
    assert [(sample.name, sample.labels, sample.value) for each in parsed for sample in each.samples] == [
        ("m_bucket", {"a": "x", "le": "1.0"}, 1),
        ("m_bucket", {"a": "x", "le": "+Inf"}, 3),
        ("m_count", {"a": "x"}, 3),
    ]


OPEN_METRICS = "application/openmetrics-text"


@pytest.mark.parametrize(
    ("accept", "open_metrics"),
    [
        ("", False),
        ("*/*", False),
        ("text/plain;version=1.0.0;escaping=allow-utf-8", False),
        (OPEN_METRICS, True),
        (f'{OPEN_METRICS}; version="1.0.0"; escaping=dots', True),
        (f"{OPEN_METRICS};version=1.0.0,{OPEN_METRICS};version=0.0.1;q=0.75,text/plain;version=0.0.4;q=0.5", True),
        (f"{OPEN_METRICS};version=2.0.0;q=0.6,{OPEN_METRICS};version=1.0.0;q=0.5,*/*;q=0.1", True),
        (f"{OPEN_METRICS};version=9.9.9", False),
        (f"{OPEN_METRICS};version=x;q=y", False),
        (f"{OPEN_METRICS};q=0", False),
        (f"text/plain;q=0.5,{OPEN_METRICS};q=0.4", False),
    ],
)
def test_the_content_type_names_a_version_that_we_write(accept, open_metrics):
    format_ = negotiate(accept)
    body = Exposition().render(Snapshot(time=0.0, ready=True, probes=(), families=()), format_)
    spoken = f"{OPEN_METRICS}; version=1.0.0" if open_metrics else "text/plain; version=0.0.4"
    assert format_.value == f"{spoken}; charset=utf-8"
    assert body.endswith(b"# EOF\n") == open_metrics


PROTOBUF = "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"


@pytest.mark.parametrize(
    ("accept", "format_"),
    [
        (PROTOBUF, ScrapeFormat.PROTOBUF),
        (f"{PROTOBUF};q=0.6,{OPEN_METRICS};version=1.0.0;escaping=allow-utf-8;q=0.5,*/*;q=0.1", ScrapeFormat.PROTOBUF),
        (f"{PROTOBUF};q=0.4,{OPEN_METRICS};q=0.5", ScrapeFormat.OPEN_METRICS),
        (f"{PROTOBUF};q=0.4,text/plain;version=0.0.4;q=0.5", ScrapeFormat.TEXT),
        (f"{PROTOBUF};q=0.4,*/*", ScrapeFormat.TEXT),
        (f"{PROTOBUF};q=0.4,*/*,text/plain;q=0", ScrapeFormat.PROTOBUF),
        (f"{PROTOBUF};q=0", ScrapeFormat.TEXT),
        (f"{PROTOBUF};q=nan", ScrapeFormat.TEXT),
        (PROTOBUF.replace("delimited", "text"), ScrapeFormat.TEXT),
        ("application/vnd.google.protobuf", ScrapeFormat.TEXT),
    ],
)
def test_the_highest_q_value_wins(accept, format_):
    assert negotiate(accept) is format_


def test_only_a_prometheus_that_would_overlook_classic_buckets_gets_them_apart():
    apart = ["Prometheus/2.42.0+ds", "Prometheus/2.53.3", "Prometheus/3.7.3"]
    together = ["Prometheus/3.8.0", "Prometheus/3.14.0-rc.0", "Prometheus/4.0.0", "Alloy/v1.8.0", "Prometheus/", ""]
    assert [each for each in apart + together if native_layout(each) is NativeLayout.APART] == apart


def test_the_metrics_of_the_process_read_as_the_library_writes_them():
    collected = list(prometheus_client.ProcessCollector(registry=None).collect())
    registry = SimpleNamespace(collect=lambda: collected)
    assert "# TYPE process_cpu_seconds_total counter\n" in library_lines(registry)
    assert library_lines(registry).encode() == prometheus_client.generate_latest(registry)
