"""`any` with alternatives that have their own source, filter, labels and key."""

import pytest

from perfbpfd.base.errors import ConfigError, ProbeError
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.config.variants import variants
from perfbpfd.running.state.identity import identity
from tests.support.recorded import plan_of


def spec_of(probe, include=""):
    return load_text(f"include: [{include}]\nprobes:\n  {probe}", "f.yaml").probes[0]


def test_an_alternative_is_the_probe_as_if_written_out():
    spec = spec_of("""p:
    any:
      - {fentry: f, filter: arg0 == 1, labels: {b: arg1, c: arg2}, key: arg3}
      - {kprobe: [g, h], labels: {c: arg4}}
    filter: pid == 2
    labels: {a: comm, b: uid}
    latency: {key: arg0, until: {kprobe: e}}""")
    first = "fentry: f, filter: 'arg0 == 1, pid == 2', labels: {a: comm, b: arg1, c: arg2}"
    second = "kprobe: [g, h], filter: pid == 2, labels: {a: comm, b: uid, c: arg4}"
    assert [variant.spec for variant in variants(spec)] == [
        spec_of(f"p: {{{first}, latency: {{key: arg3, until: {{kprobe: e}}}}}}"),
        spec_of(f"p: {{{second}, latency: {{key: arg0, until: {{kprobe: e}}}}}}"),
    ]


def test_labels_are_in_one_order_whichever_is_chosen():
    spec = spec_of("p: {any: [{kprobe: f, labels: [pid, uid]}, {kprobe: g, labels: [uid, pid]}]}")
    assert [[label.name for label in variant.spec.labels] for variant in variants(spec)] == [["pid", "uid"]] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("any: [{kprobe: f, labels: [pid]}, {kprobe: g}]", 'only some alternatives of `any` have the label "pid"'),
        ("any: [{kprobe: f}], kprobe: g", "any and kprobe are both sources"),
        ("any: [{filter: pid == 1}]", "it has no source"),
        ("any: []", "this list has 0 items"),
        ("any: [f]", "expected a map"),
        ("any: [{kprobe: f, key: arg0}]", "key needs `until`"),
        ("any: [{kprobe: f, sum: arg0}]", "sum"),
        ("any: [{kprobe: f}, {tracepoint: g}], sum: retval", "a tracepoint cannot supply retval"),
        ("any: [{kprobe: f, labels: [pid, pid]}]", 'the label "pid" is repeated'),
        (f"any: [{{kprobe: f, filter: '{','.join(['pid != 1'] * 64)}'}}], filter: uid == 0", "needs 65 entries"),
    ],
)
def test_mistakes_are_named_with_their_line(options, words):
    with pytest.raises(ConfigError) as raised:
        spec_of(f"p: {{{options}}}")
    [problem] = map(str, raised.value.problems)
    assert problem.startswith("f.yaml:3: ") and words in problem


def test_the_first_that_fits_this_kernel_is_chosen():
    alternatives = [{"kprobe": "vfs_write", "filter": "args.err == 0"}, {"fentry": "nothing"}, {"kprobe": "vfs_read"}]
    plan = plan_of(any=alternatives)
    assert ([group.function for group in plan.groups], plan.chosen) == (["vfs_read"], ("kprobe:vfs_read",))


def test_alternatives_with_one_target_are_told_apart():
    plan = plan_of(any=[{"kprobe": "vfs_write", "filter": "args.err == 0"}, {"kprobe": "vfs_write"}])
    assert plan.chosen == ("vfs_write (alternative 2)",)
    [cause] = plan.passed_over
    assert "err" in cause


def test_a_name_that_no_type_has_is_misspelt_unless_it_is_declared():
    first = {"kprobe": "vfs_write", "filter": "args.file.f_flgas == 0"}
    with pytest.raises(ProbeError, match=r'(?s)no field "f_flgas".*other_kernels: \[f_flgas\]'):
        plan_of(any=[first, {"kprobe": "vfs_read"}])
    assert plan_of(any=[first | {"other_kernels": "f_flgas"}, {"kprobe": "vfs_read"}]).chosen == ("vfs_read",)


def test_companions_share_the_users_filter_unless_the_probe_is_remade():
    def filters(entry):
        specs = load_text(f"include: [tcp_connections]\nprobes: {{tcp_connections: {entry}}}").probes
        return [[str(clause[0].left) for clause in spec.body.filter] for spec in specs]

    assert filters("{filter: cpu == 1}") == [["cpu"]] * 4
    assert filters("{kprobe: f}") == [[]]


def test_if_none_fits_each_gives_its_cause():
    with pytest.raises(ProbeError, match=r'(?s)no argument "err".*no function named nothing'):
        plan_of(any=[{"kprobe": "vfs_write", "filter": "args.err == 0"}, {"kprobe": "nothing"}])


def test_a_users_filter_joins_those_of_a_bundled_probe():
    spec = spec_of("cpu_profile: {filter: cpu == 1}", include="cpu_profile")
    subjects = [[str(clause[0].left) for clause in each.spec.body.filter] for each in variants(spec)]
    assert subjects == [["pid", "cpu"], ["pid", "cpu"]]
    assert spec_of("cpu_throttle_duration: {filter: null}", include="cpu_throttle_duration").body.filter == ()


def test_every_alternative_is_part_of_the_meaning_but_for_its_constants():
    def meaning(second):
        return identity(spec_of(f"p: {{any: [{{kprobe: f}}, {{kprobe: g, filter: {second}}}]}}")).meaning

    assert meaning("arg0 == 1") == meaning("arg0 == 2") != meaning("arg1 == 1")
