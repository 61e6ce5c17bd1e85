"""A whole probe, typed at one site or at one pair of sites."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from perfbpfd.base.errors import Place, ProbeError, Problem, Reason, mismatch
from perfbpfd.compiler import tree
from perfbpfd.compiler.check.columns import check_column
from perfbpfd.compiler.check.constants import STRING_SIZE
from perfbpfd.compiler.check.filters import check_clause
from perfbpfd.compiler.check.scope import EndScope, Scope, Use
from perfbpfd.compiler.sites import Placement
from perfbpfd.compiler.watches import SkipPlan, Watches
from perfbpfd.config.spec import Column, HookSpec, MetricSpec, ProbeSpec
from perfbpfd.host.facts import Facts
from perfbpfd.language import nodes, syntax
from perfbpfd.language.access import need_number, offset_of
from perfbpfd.language.layout import WORD
from perfbpfd.language.nodes import Bound, Builtin, Fact, Literal, Node, Operation, Operator
from perfbpfd.language.types import UINT32
from perfbpfd.language.values import Printer, Value
from perfbpfd.measures import measures

_EVENT_STRING_SIZE = 256
# A call's id has the thread in this many bits at its top, and the low bits of the stack's address below.
_THREAD_BITS = 24


@contextlib.contextmanager
def _at(place: Place) -> Iterator[None]:
    """Give a place in the configuration to the problems that are raised inside."""
    try:
        yield
    except Problem as problem:
        raise problem.at(place) from None


def _filter(scope: Scope, clauses: Iterable[syntax.Clause], place: Place) -> tuple[tree.Clause, ...]:
    with _at(place):
        return tuple(check_clause(scope, clause) for clause in clauses)


def _columns(scope: Scope, columns: Iterable[Column], string_size: int = STRING_SIZE) -> tuple[tree.Column, ...]:
    checked = []
    for column in columns:
        with _at(column.place):
            checked.append(check_column(scope, column, string_size))
    return tuple(checked)


def _metric(scope: Scope, metric: MetricSpec) -> tree.Metric:
    spec = metric.measure
    measure = measures()[spec.kind]
    amount = None
    if spec.value:
        with _at(spec.place):
            value = need_number(scope.read(spec.value, Use.NUMBER, WORD), "a measure")
        amount = tree.Amount(
            value.word,
            is_lost_if_negative=value.signed and not measure.allows_negative,
            can_exceed_32_bits=value.type.size > 4,
        )
    return tree.Metric(amount, _columns(scope, metric.labels), measure.updates(spec), measure.feeds(spec))


def _call_id(scope: Scope) -> tuple[Node, ...]:
    """The key that joins an entry to its return: the thread, the depth of its stack and the site.

    The depth tells nested calls apart, and also the idle tasks, which all have thread 0.
    """
    frame: nodes.Word = Literal(0)
    if scope.site.frames:
        entry_frame, return_frame = scope.site.frames
        frame = return_frame if scope.at_return else entry_frame
    thread = nodes.shift_left(scope.term("tid").word, 64 - _THREAD_BITS)
    depth = nodes.shift_right(nodes.shift_left(frame, _THREAD_BITS), _THREAD_BITS)
    return (Operation(Operator.XOR, Operation(Operator.OR, thread, depth), Builtin(Fact.SITE_ID)),)


def _key(scope: Scope, hook: HookSpec) -> tuple[Node, ...]:
    """The key that joins a start to the end of `until`. By default it is the thread, or for an idle task its CPU."""
    if not hook.key:
        inverted_cpu = Operation(Operator.XOR, Builtin(Fact.CPU), Literal(-1))
        return (nodes.Let(scope.term("tid").word, nodes.Choice(Bound(), Bound(), inverted_cpu)),)
    with _at(hook.targets.place):
        return tuple(scope.read(expr, Use.NUMBER, STRING_SIZE).node for expr in hook.key)


def _recording_hook(
    spec: ProbeSpec, scope: Scope, until_scope: Scope, key: tuple[Node, ...], clauses: tuple[tree.Clause, ...]
) -> tree.RecordingHook:
    """`until_scope` is for the labels that are written inside `until`, and `scope` for everything else."""
    metrics = tuple(_metric(scope, metric) for metric in spec.metrics)
    labels = _columns(scope, spec.hooks[0].labels)
    if spec.until:
        labels += _columns(until_scope, spec.until.labels)
    event = _columns(scope, spec.events, _EVENT_STRING_SIZE)
    uses_latency = any("latency" in syntax.terms(expr) for expr in spec.expressions())
    return tree.RecordingHook(key, uses_latency, clauses, labels, metrics, event)


def _two_hooks(
    spec: ProbeSpec, start: Scope, end: EndScope, until_scope: Scope
) -> tuple[tree.StartHook, tree.RecordingHook]:
    """`end` and `until_scope` are the same hook, but what is written inside `until` is never read at the start."""
    body, until = spec.hooks[0], spec.until
    late_clauses = [clause for clause in body.filter if any(end.is_late(each.left) for each in clause)]
    early_clauses = [clause for clause in body.filter if clause not in late_clauses]
    start_filter = _filter(start, early_clauses, body.filter_place)

    if until:
        start_key, end_key = _key(start, body), _key(until_scope, until)
        if list(map(tree.size_of, start_key)) != list(map(tree.size_of, end_key)):
            problem = mismatch("the two keys differ in kind", "pair numbers with numbers and strings with strings")
            raise problem.at(until.targets.place)
    else:
        start_key, end_key = _call_id(start), _call_id(end)

    end_filter = _filter(end, late_clauses, body.filter_place)
    if until:
        end_filter += _filter(until_scope, until.filter, until.filter_place)
    recording = _recording_hook(spec, end, until_scope, end_key, end_filter)

    # A start is tied to its thread, and ends with it, unless a key of the user's says otherwise.
    thread = Literal(0) if body.key else start.term("tid").word
    start_hook = tree.StartHook(
        start_key, start_filter, tuple(end.saved), thread, pairs_by_call=until is None, replaces=spec.restart != "keep"
    )
    return start_hook, recording


def _skip_check(spec: ProbeSpec, watches: Watches, end: EndScope) -> tree.SkipCheck:
    if spec.until:
        return tree.SkipCheck(watches)
    offset = offset_of(end.types, "task_struct", "se") + offset_of(end.types, "sched_entity", "nr_migrations")
    migrations = Value(UINT32, nodes.TaskField(offset))
    return tree.SkipCheck(watches, (end.save(migrations).word, migrations.word), end.site.loses_returns)


def check_probe(
    spec: ProbeSpec,
    facts: Facts,
    functions: Printer,
    first: Placement,
    second: Placement | None,
    skips: SkipPlan,
) -> tree.CheckedProbe:
    """Check a generated probe with its hook at `first` and its end, if it has one, at `second`. Raises ProbeError.

    `functions` is the printer of the `function` term.
    """
    scope = Scope(first, facts, functions)
    if second is None:
        body = spec.hooks[0]
        recording = _recording_hook(spec, scope, scope, (), _filter(scope, body.filter, body.filter_place))
        probe = tree.CheckedProbe(None, recording, first.point.exclusive)
    else:
        end = EndScope(second, facts, functions, start=scope, is_return=spec.until is None)
        skip_check = _skip_check(spec, skips.watches, end) if skips.watches else None
        start, recording = _two_hooks(spec, scope, end, Scope(second, facts, functions))
        exclusive = first.point.exclusive and second.point.exclusive
        probe = tree.CheckedProbe(start, recording, exclusive, skip_check, skips.witnessed)
    if facts.cgroup_root is None and probe.names_cgroups:
        raise ProbeError(
            Reason.UNSUPPORTED,
            "cgroup, unit, container_id and pod_uid need cgroup v2, which is not mounted",
            "boot with systemd.unified_cgroup_hierarchy=1",
        )
    return probe
