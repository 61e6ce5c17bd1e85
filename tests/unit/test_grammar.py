"""Expressions and filters."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfbpfd.base.errors import ConfigError, ProbeError, Problem
from perfbpfd.compiling.compiler.layout.filter_table import DONE, GROUP_BEGIN, GROUP_END
from perfbpfd.compiling.compiler.offline import offline_problems
from perfbpfd.compiling.compiler.plan import plan
from perfbpfd.probes.config.expressions import parse_expression, parse_filter
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.language import syntax as ast
from tests.support.recorded import facts, plan_of

WORDS = """pid comm retval latency task unit cgroup container_id function ip arg0 arg5 args.file args.count args.buf
args.pos args . .f_inode .i_sb .comm .flags .as(file) .as(u8) .as( [0] [99] [ ] ( ) errno( str( inet( unit( ksym( ntohs(
path( argv( peer( local_port( hex( entry( exit( global( - * / % | ^ << !~ 10.0.0.0/8 ::1 TCP_CLOSE
+ & >> == != < >= ~ , || && 0 -1 0xff 63 64 10ms 18446744073709551615 "x" "*/" 'a*' " /a/b ENOENT é \\""".split()  # noqa: SIM905
SOUP = st.lists(st.sampled_from(WORDS), min_size=1, max_size=7).map("".join)
SUFFIXES = st.sampled_from((".comm", ".f_inode", ".as(u8)", ".as(file)", "[1]", ".as(int *)"))
CALLS = st.sampled_from("errno str inet unit ksym ntohs signal path argv peer local_port hex entry exit".split())  # noqa: SIM905
OPERATORS = st.sampled_from(("+", "-", "*", "/", "%", "|", "<<"))
TESTS = st.sampled_from(("> 1", "== comm", "!= (arg0)"))


@st.composite
def one_step_more(draw, inner):
    first, second = draw(inner), draw(inner)
    forms = (
        first + draw(SUFFIXES),
        f"{draw(CALLS)}({first})",
        f"({first} {draw(OPERATORS)} {second})",
        f"({first} {draw(st.sampled_from(('& 3', '>> 1', '& ENOENT')))})",
        f"({first} if {second} {draw(TESTS)} else {second})",
        f'({first} if {second} {draw(TESTS)} else "x")',
    )
    return draw(st.sampled_from(forms))


EXPRESSIONS = st.recursive(
    st.sampled_from([word for word in WORDS[:16] if word != "args"]), one_step_more, max_leaves=6
)


def test_or_binds_tighter_than_the_comma_and_spaces_are_optional():
    clauses = parse_filter("pid==1||pid>=0x10,uid&4 , args.a & 3 != -2, latency>1.5ms")
    assert [[(str(each.left), each.operator, each.right.number) for each in clause] for clause in clauses] == [
        [("pid", "==", 1), ("pid", ">=", 16)],
        [("uid", "&", 4)],
        [("(args.a & 3)", "!=", -2)],
        [("latency", ">", 1_500_000)],
    ]


@pytest.mark.parametrize(("singles", "group", "fits"), [(64, 0, True), (65, 0, False), (0, 62, True), (1, 62, False)])
def test_the_table_holds_exactly_64_entries(singles, group, fits):
    text = ",".join(filter(None, [*["pid == 1"] * singles, "||".join(["pid == 1"] * group)]))
    if fits:
        assert ast.table_entries(parse_filter(text)) == 64
        assert plan_of(kprobe="vfs_write", filter=text).filter_table[-1] != DONE
    else:
        with pytest.raises(Problem, match="needs 65 entries; the limit is 64"):
            parse_filter(text)


def test_the_table_is_perfs():
    table = plan_of(kprobe="vfs_write", filter="pid > 5, uid == 1 || uid & 8").filter_table
    assert table == (2, 5, GROUP_BEGIN, 0, 1, 6, 8, GROUP_END, DONE)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("pid == 1 && uid == 2", "write a comma"),
        ("args.a->b == 1", "write . where C has ->"),
        ("pdi == 1", "did you mean pid"),
        ("pid = 1", "expected one of =="),
        ('comm ~ "x*y"', "another glob"),
        ("pid == 0x10000000000000000", "64 bits"),
        ("(" * 500 + "pid", "at most 32 parts"),
    ],
)
def test_a_wrong_filter_gets_its_remedy(text, remedy):
    with pytest.raises(Problem) as raised:
        parse_filter(text)
    assert remedy in str(raised.value)


@given(EXPRESSIONS)
def test_an_expression_reads_back_from_its_own_text(text):
    try:
        expr = parse_expression(text)
        again = parse_expression(str(expr))
    except Problem as problem:
        assert "at most 32 parts" in problem.message
    else:
        assert again == expr


@settings(max_examples=600)
@given(
    SOUP | st.text(max_size=12) | EXPRESSIONS,
    st.sampled_from(("", " == 1", ' != "*/x"', " ~ a*", " < -1", " == ENOENT", " !~ *a", " == pid", " > args.count")),
)
def test_any_text_gives_a_plan_or_a_clean_error_and_never_reaches_the_c(text, comparison):
    uses = (
        {"filter": text + comparison},
        {"labels": {"l": text}},
        {"sum": text},
        {"events": {"e": {"value": text, "map": {"*/x": "*/x", "1..2": "y"}}}},
    )
    for use in uses:
        for source in ("kprobe", "fexit"):
            with contextlib.suppress(ConfigError, ProbeError):
                [spec] = load_text(json.dumps({"probes": {"p": {source: "vfs_write", **use}}})).probes
                early_problems = offline_problems(spec)
                bodies = plan(spec, facts()).bodies
                assert not early_problems, "it runs on this kernel, so --offline must not refuse it"
                assert not any(word in body for body in bodies for word in ('"', "*/", "é", "args"))
