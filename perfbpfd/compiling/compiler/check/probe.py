"""A whole probe, typed at one site or at one pair of sites."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from perfbpfd.base.errors import Place, ProbeError, Problem, Reason, mismatch
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.columns import check_column
from perfbpfd.compiling.compiler.check.constants import PRINTED_STRING_SIZE, STRING_SIZE, Use
from perfbpfd.compiling.compiler.check.end_scope import EndScope
from perfbpfd.compiling.compiler.check.filters import check_clause
from perfbpfd.compiling.compiler.check.items import check_owner
from perfbpfd.compiling.compiler.check.profile import check_profile, kernel_columns
from perfbpfd.compiling.compiler.check.scope import ProbeContext, Scope
from perfbpfd.compiling.compiler.check.split import check_split
from perfbpfd.compiling.compiler.sites import Placement
from perfbpfd.compiling.compiler.watches import SkipPlan, Watches
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.outputs.export.family import MOST_EXEMPLAR_CHARACTERS
from perfbpfd.probes.config.spec import Column, HookSpec, MetricSpec, ProbeSpec
from perfbpfd.probes.language import nodes, syntax
from perfbpfd.probes.language.access import need_number, offset_of
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Builtin, Fact, Literal, Node, Operation, Operator
from perfbpfd.probes.language.types import UINT32
from perfbpfd.probes.language.updates import HALF_WORD_BITS
from perfbpfd.probes.language.values import Printer, Value
from perfbpfd.probes.measures import measures
from perfbpfd.probes.measures.spec import OUTSTANDING, SPLIT, MeasureSpec
from perfbpfd.probes.protocols.base import Common
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.calls import register
from perfbpfd.probes.sources.nesting import place_in_kernel
from perfbpfd.probes.sources.request import RequestTarget

# The code that searches a string takes the verifier some milliseconds. Only so many patterns get it just in case.
_FEW_PATTERNS = 4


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


def _columns(scope: Scope, columns: Iterable[Column], string_size: int) -> tuple[tree.Column, ...]:
    checked = []
    for column in columns:
        with _at(column.place):
            checked.append(check_column(scope, column, string_size))
    return tuple(checked)


def check_amount(scope: Scope, spec: MeasureSpec) -> tree.Amount | None:
    """The value that a measure records, if it has one."""
    if spec.value is None:
        return None
    with _at(spec.place):
        value = need_number(scope.read(syntax.by_magnitude(spec.value), Use.NUMBER, WORD), "a measure")
    is_lost_if_negative = value.signed and not measures()[spec.kind].allows_negative
    return tree.Amount(value.word, is_lost_if_negative, can_exceed_32_bits=value.type.size > 4)


def _metric(scope: Scope, metric: MetricSpec) -> tree.Metric:
    spec, measure = metric.measure, measures()[metric.measure.kind]
    if spec.kind == OUTSTANDING:
        return tree.Metric(None, (), measure.updates(spec), measure.feeds(spec), counts_items=True)
    amount = check_amount(scope, spec)
    labels = _columns(scope, metric.labels, scope.context.label_size)
    exemplar = _columns(scope, metric.exemplar, min(scope.context.label_size, MOST_EXEMPLAR_CHARACTERS))
    return tree.Metric(amount, labels, measure.updates(spec), measure.feeds(spec), exemplar)


def _call_id(scope: Scope) -> tuple[Node, ...]:
    """The key that joins an entry to its return: the site's id for the call, and the site itself."""
    call_id = scope.exit.call_id if scope.exit else scope.site.call_id
    call = call_id(scope.types).word if call_id else Builtin(Fact.TASK_ADDRESS)
    return (Operation(Operator.XOR, call, Builtin(Fact.SITE_ID)),)


def _nesting(spec: ProbeSpec, start: Scope) -> tree.Nesting | None:
    """What `outermost` reads at an entry. Only the calls of functions nest; system calls never do."""
    site = start.site
    if spec.outermost is None or not (site.call_id and (site.stack_place or site.is_kernel_function)):
        return None
    with _at(spec.outermost.place):
        per = spec.outermost.per
        number = need_number(start.read(per, Use.NUMBER, WORD), "`per`").word if per else Literal(0)
        if site.stack_place:
            return tree.Nesting(site.stack_place(start.types), number)
        return tree.Nesting(place_in_kernel(site.call_id(start.types).word, start.types), number)


def _may_span_exec(spec: ProbeSpec) -> bool:
    """Whether, by the names of its targets, a thread may take on its process's id between the start and the end."""
    targets = spec.hooks[0].targets
    return not sources()[targets.source].is_in_user_code and any("exec" in name for name in targets.names)


def _uncut(node: nodes.Bytes) -> nodes.Bytes:
    """A part of a key, with each string that might be cut replaced by one that stands for the whole."""
    if isinstance(node, nodes.ChoiceOfBytes):
        return replace(node, if_true=_uncut(node.if_true), if_false=_uncut(node.if_false))
    if isinstance(node, nodes.LoadString) and tree.has_any_length(node):
        return tree.KeyString(node.size, node.address)
    return node


def _key_parts(scope: Scope, parts: Iterable[syntax.Expr], place: Place) -> tuple[Node, ...]:
    with _at(place):
        read = [scope.with_any_task().read(expr, Use.NUMBER, STRING_SIZE).node for expr in parts]
    return tuple(_uncut(part) if isinstance(part, nodes.Bytes) else part for part in read)


def _check_alike(first: Iterable[Node], second: Iterable[Node], place: Place) -> None:
    if list(map(tree.size_of, first)) != list(map(tree.size_of, second)):
        raise mismatch("the two keys differ in kind", "pair numbers with numbers and strings with strings").at(place)


def _key(scope: Scope, hook: HookSpec, may_span_exec: bool, by_goroutine: bool) -> tuple[Node, ...]:
    """The key that joins a start to the end of `until`. By default it is the thread, goroutine or idle CPU."""
    if hook.key:
        return _key_parts(scope, hook.key, hook.targets.place)
    scope = scope.with_any_task()
    if by_goroutine:
        registers = CONVENTIONS[scope.context.facts.machine]
        return register(registers, registers.goroutine), scope.term("pid").word
    if may_span_exec:
        return Builtin(Fact.TASK_ADDRESS), scope.term("pid").word
    inverted_cpu = Operation(Operator.XOR, Builtin(Fact.CPU), Literal(-1))
    return (nodes.Let(scope.term("tid").word, nodes.Choice(Bound(), Bound(), inverted_cpu)),)


def _items(spec: ProbeSpec, scope: Scope, labels: tuple[tree.Column, ...]) -> tree.Items | None:
    """What `outstanding` keeps of each hit. `labels` are the probe's."""
    metric, start, profile = spec.outstanding, spec.hooks[0], spec.profile
    if metric is None:
        return None
    key = _key(scope, start, may_span_exec=False, by_goroutine=False)
    if replaces := _key_parts(scope, spec.replaces, start.targets.place):
        _check_alike(key, replaces, start.targets.place)
    return tree.Items(
        key,
        replaces,
        check_amount(scope, metric.measure),
        labels + _columns(scope, metric.labels, scope.context.label_size),
        check_owner(spec, scope),
        kernel_columns(scope, at_start=False) if profile and profile.has_kernel else (),
        nodes.NamedStack(scope.user_stack(), is_kept=bool(spec.events)) if profile and profile.has_user else None,
    )


def _release(hook: HookSpec, scope: Scope, items: tree.Items) -> tree.Release:
    """The `until` of `outstanding`. A hit that fails its filter has ended nothing, as one that fails `when`."""
    key = _key(scope, hook, may_span_exec=False, by_goroutine=False)
    _check_alike(items.key, key, hook.targets.place)
    return tree.Release(
        key, _filter(scope, hook.when, hook.when_place) + _filter(scope, hook.filter, hook.filter_place)
    )


def _recording_hook(
    spec: ProbeSpec, scope: Scope, until_scope: Scope, key: tuple[Node, ...], clauses: tuple[tree.Clause, ...]
) -> tree.RecordingHook:
    """`until_scope` is for what is written inside `until`, and `scope` for everything else."""
    metrics = tuple(_metric(scope, metric) for metric in spec.metrics)
    labels = _columns(scope, spec.hooks[0].labels, scope.context.label_size)
    event = _columns(scope, spec.events, PRINTED_STRING_SIZE)
    when: tuple[tree.Clause, ...] = ()
    if spec.until:
        labels += _columns(until_scope, spec.until.labels, scope.context.label_size)
        event += _columns(until_scope, spec.until.events, PRINTED_STRING_SIZE)
        when = _filter(until_scope, spec.until.when, spec.until.when_place)
    uses_latency = any("latency" in syntax.terms(expr) for expr in spec.expressions())
    profile, items = check_profile(spec, scope), _items(spec, scope, labels)
    return tree.RecordingHook(key, uses_latency, clauses, labels, metrics, event, when, profile, spec.sample, items)


def _thread(spec: ProbeSpec, start: Scope) -> nodes.Word:
    """As in tree.StartHook. A start is tied to its thread, and ends with it, unless a key of the user's pairs it."""
    key, any_task = spec.hooks[0].key if spec.until else (), start.with_any_task()
    starter = nodes.shift_left(any_task.term("tid").word, HALF_WORD_BITS)
    if key:
        is_own_thread = syntax.Term("tid") in key or not start.site.may_interrupt
        return starter if is_own_thread else Literal(0)
    if _may_span_exec(spec) or start.site.is_go:
        return Operation(Operator.OR, starter, any_task.term("pid").word)
    return any_task.term("tid").word


def _two_hooks(
    spec: ProbeSpec, start: Scope, end: EndScope, until_scope: Scope
) -> tuple[tree.StartHook, tree.RecordingHook]:
    """`end` and `until_scope` are the same hook, but what is written inside `until` is never read at the start."""
    body, until = spec.hooks[0], spec.until
    with _at(body.filter_place):
        late_clauses = [clause for clause in body.filter if any(map(end.is_late, syntax.sides((clause,))))]
    nesting = _nesting(spec, start)
    if nesting or spec.replaces:
        # A call that the filter rejects must still hide those inside it, and end what it replaces.
        late_clauses = list(body.filter)
    early_clauses = [clause for clause in body.filter if clause not in late_clauses]
    start_filter = _filter(start, early_clauses, body.filter_place)

    if until:
        kind = _may_span_exec(spec), start.site.is_go and until_scope.site.is_go
        start_key, end_key = _key(start, body, *kind), _key(until_scope, until, *kind)
        _check_alike(start_key, end_key, until.targets.place)
    else:
        start_key, end_key = _call_id(start), _call_id(end)

    end_filter = _filter(end, late_clauses, body.filter_place)
    if until:
        end_filter += _filter(until_scope, until.filter, until.filter_place)
    recording = _recording_hook(spec, end, until_scope, end_key, end_filter)
    if split := next((metric.measure for metric in spec.metrics if metric.measure.kind == SPLIT), None):
        with _at(split.place):
            recording = replace(recording, split=check_split(end, start.site.is_go or end.site.is_go))

    start_hook = tree.StartHook(
        start_key,
        start_filter,
        tuple(end.saved),
        _thread(spec, start),
        pairs_by_call=until is None,
        replaces=spec.restart != "keep",
        nesting=nesting,
    )
    return start_hook, recording


def _for_requests(probe: tree.CheckedProbe, start: Scope, target: str) -> tree.CheckedProbe:
    """The probe with its start and its end paired as a protocol's parser says."""
    assert probe.start
    key = (nodes.RequestWord(Common.KEY),)
    starter = nodes.shift_left(start.term("tid").word, HALF_WORD_BITS)
    thread = Operation(Operator.OR, starter, nodes.RequestWord(Common.OWNER))
    return replace(
        probe,
        start=replace(probe.start, key=key, thread=thread, pairs_by_call=False),
        recording=replace(probe.recording, key=key),
        requests=RequestTarget.parse(target),
    )


def _has_few_patterns(spec: ProbeSpec) -> bool:
    clauses = (clause for hook in spec.hooks for clause in (*hook.filter, *hook.when))
    comparisons = [comparison for clause in clauses for comparison in clause]
    comparisons += (part.condition for part in spec.parts() if isinstance(part, syntax.Conditional))
    return sum("~" in comparison.operator for comparison in comparisons) <= _FEW_PATTERNS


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
    release: Placement | None,
    skips: SkipPlan,
    label_size: int,
    has_mixed_types: bool,
) -> tree.CheckedProbe:
    """Check a generated probe with its hook at `first` and its end, if it has one, at `second`. Raises ProbeError.

    `release` is the `until` of `outstanding`. `functions`, `label_size` and `has_mixed_types` are as in ProbeContext.
    """
    context = ProbeContext(
        facts, functions, all_search=_has_few_patterns(spec), label_size=label_size, has_mixed_types=has_mixed_types
    )
    scope = Scope(first, context)
    if second is None:
        body = spec.hooks[0]
        recording = _recording_hook(spec, scope, scope, (), _filter(scope, body.filter, body.filter_place))
        probe = tree.CheckedProbe(None, recording, first.point.exclusive)
    else:
        is_return = spec.until is None
        follows_pointers = is_return and sources()[first.source].returns
        end = EndScope(second, context, scope, is_return, follows_pointers, spec.may_end_elsewhere)
        skip_check = _skip_check(spec, skips.watches, end) if skips.watches else None
        start, recording = _two_hooks(spec, scope, end, Scope(second, context))
        exclusive = first.point.exclusive and second.point.exclusive
        probe = tree.CheckedProbe(start, recording, exclusive, skip_check, skips.holding_off_id)
    if first.site.guard:
        probe = replace(probe, guard=first.site.guard(scope.types).word)
    if spec.follows_requests:
        probe = _for_requests(probe, scope, first.target)
    if release and spec.release and probe.recording.items:
        checked = _release(spec.release, Scope(release, context), probe.recording.items)
        probe = replace(probe, release=checked, exclusive=False)
    if facts.cgroup_root is None and probe.names_cgroups:
        raise ProbeError(
            Reason.UNSUPPORTED,
            "the names of cgroups, units, pods and containers need cgroup v2, which is not mounted",
            "boot with systemd.unified_cgroup_hierarchy=1",
        )
    return probe
