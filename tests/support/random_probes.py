"""Valid probes that mix every part of the language, each with a plain evaluator of what it must record.

They are written for a function that returns its first argument. The evaluator shares no code with the product.
"""

import errno
import json
import operator
import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

COMPARISONS = {"==": operator.eq, "!=": operator.ne, ">": operator.gt, "<=": operator.le, "&": operator.and_}
BUCKETS = (1, 300, 2**32)


@dataclass(frozen=True)
class Call:
    """One call of the workload. `memory` is what its first argument points to, or None if that cannot be read."""

    pid: int
    comm: str
    arg0: int
    arg1: int
    memory: bytes | None
    # Whether the end of `until` follows, with arg1 as its key.
    is_finished: bool


@dataclass(frozen=True)
class Expression:
    """`value` gives a call's value, or None for a failed read. It is None itself if only the kernel can know."""

    text: str
    value: Callable | None = None
    # For a number that prints as a name.
    show: Callable = lambda value: value


def signed(number, bits):
    number %= 2**bits
    return number - 2**bits if number >= 2 ** (bits - 1) else number


def in_memory(read):
    return lambda call: None if call.memory is None else read(call.memory)


def error_name(number):
    return {0: "OK", **errno.errorcode}.get(number, str(number))


NUMBERS = (
    Expression("pid", lambda call: call.pid),
    Expression("tid", lambda call: call.pid),
    Expression("uid", lambda call: 0),
    Expression("arg0.as(u64)", lambda call: call.arg0),
    Expression("arg1.as(u64)", lambda call: call.arg1),
    Expression("arg1.as(int)", lambda call: signed(call.arg1, 32)),
    Expression("arg1.as(s64) >> 2", lambda call: signed(call.arg1, 64) >> 2),
    Expression("arg0.as(u16)", lambda call: call.arg0 % 2**16),
    Expression("arg0 & 0xff", lambda call: call.arg0 & 0xFF),
    Expression("arg0 >> 3", lambda call: call.arg0 >> 3),
    Expression("arg0.as(u64) + arg1.as(u64)", lambda call: (call.arg0 + call.arg1) % 2**64),
    Expression("task.tgid", lambda call: call.pid),
    Expression("task.in_execve", lambda call: 0),
    Expression("arg0.as(iphdr).ihl", in_memory(lambda memory: memory[0] & 0xF)),
    Expression("arg0.as(s8 *)[1] + 1", in_memory(lambda memory: signed(memory[1], 8) + 1)),
    Expression("errno(arg1)", lambda call: abs(signed(call.arg1, 32)), error_name),
    Expression("ntohs(arg0)", lambda call: socket.ntohs(call.arg0 % 2**16)),
    Expression("cpu"),
    Expression("time"),
    Expression("ksym(arg0)"),
)
AT_RETURN = (
    Expression("retval.as(int)", lambda call: signed(call.arg0, 32)),
    Expression("retval.as(s64) + arg1.as(u64)", lambda call: signed(call.arg0 + call.arg1, 64)),
)
LATENCY = Expression("latency")
STRINGS = (
    Expression("comm", lambda call: call.comm),
    Expression("str(arg0)", in_memory(lambda memory: memory.partition(b"\0")[0].decode())),
    Expression("task.group_leader.comm", lambda call: call.comm),
    Expression("unit"),
    Expression("cgroup"),
)
OTHERS = (
    Expression("inet(arg0.as(in6_addr))", in_memory(lambda memory: socket.inet_ntop(socket.AF_INET6, memory[:16]))),
    Expression("function", lambda call: "call"),
    Expression("container_id"),
)
# For numbers and for strings: a `map`, and the text that it gives for a value.
NUMBER_MAP = {"0": "a", "1..9": "b", "77": "a"}, lambda n: "a" if n in (0, 77) else "b" if 1 <= n <= 9 else None
STRING_MAP = {"t*": "a", "/x": "b"}, lambda text: "a" if text.startswith("t") else "b" if text == "/x" else None


@dataclass(frozen=True)
class Comparison:
    left: Expression
    operator: str
    right: int | str

    @property
    def text(self):
        return f"{self.left.text} {self.operator} {json.dumps(self.right)}"

    def verdict(self, call):
        """True, False, or None if the left side cannot be read."""
        value = self.left.value(call)
        return None if value is None else bool(COMPARISONS[self.operator](value, self.right))


@dataclass(frozen=True)
class Column:
    expression: Expression
    map: tuple | None = None
    default: str | None = None

    @property
    def options(self):
        if self.map is None:
            return self.expression.text
        options = {"value": self.expression.text, "map": self.map[0]}
        return {**options, "default": self.default} if self.default else options

    def shown(self, call):
        value = self.expression.value(call)
        if value is None:
            return None
        folded = self.map[1](value) if self.map else None
        return folded or self.default or self.expression.show(value)


@dataclass
class Outcome:
    """What a probe must show: its books, the measure's values by set of labels, and its events."""

    books: Counter = field(default_factory=Counter)
    values: dict = field(default_factory=lambda: defaultdict(list))
    events: list = field(default_factory=list)


@dataclass(frozen=True)
class Probe:
    source: str
    measure: str
    value: Expression | None
    # For the measure "until": its source, and its `restart`.
    until: str
    restart: str
    key: tuple
    clauses: list
    labels: dict
    events: dict

    @property
    def options(self):
        """The probe as the configuration has it."""
        options = dict([self.source.split(": ")])
        if self.measure == "until":
            until = {**dict([self.until.split(": ")]), "key": [part.replace("arg1", "arg0") for part in self.key]}
            options["latency"] = {"key": self.key, "until": until, "restart": self.restart}
        elif self.measure == "latency":
            options["latency"] = None
        elif self.measure == "histogram":
            options["histogram"] = {"value": self.value.text, "buckets": BUCKETS}
        elif self.value:
            options[self.measure] = {"value": self.value.text}
        if self.clauses:
            options["filter"] = ", ".join(" || ".join(each.text for each in clause) for clause in self.clauses)
        options["labels"] = {name: column.options for name, column in self.labels.items()}
        options["events"] = {name: column.options for name, column in self.events.items()}
        return {**options, "max_series": 64, "ring_pages": 16}

    def _filter_book(self, call):
        """The book for a call that does not pass. Clauses that need the return are tried after the others."""
        for clause in sorted(self.clauses, key=lambda clause: any(each.left in AT_RETURN for each in clause)):
            verdicts = [comparison.verdict(call) for comparison in clause]
            if True not in verdicts:
                return "read_fault" if None in verdicts else "filtered"
        return None

    def _record(self, call, outcome):
        value = self.value.value(call) if self.value else 0
        if value is None:
            outcome.books["read_fault"] += 1
        elif value < 0 and self.measure != "gauge":
            outcome.books["negative"] += 1
        else:
            outcome.books["recorded"] += 1
            shown = (column.shown(call) for column in self.labels.values())
            outcome.values[tuple("" if each is None else str(each) for each in shown)].append(value)
            if self.events:
                outcome.books["events_delivered"] += 1
                outcome.events.append({name: column.shown(call) for name, column in self.events.items()})

    def outcome(self, calls):
        outcome, waiting = Outcome(), {}
        for call in calls:
            outcome.books["hits"] += 1
            key = call.arg1, call.comm if "comm" in self.key else None
            if book := self._filter_book(call):
                outcome.books[book] += 1
            elif self.measure != "until":
                self._record(call, outcome)
            elif key in waiting and self.restart == "keep":
                outcome.books["filtered"] += 1
            else:
                if key in waiting:
                    outcome.books["restarted"] += 1
                waiting[key] = call
            if call.is_finished and key in waiting:
                self._record(waiting.pop(key), outcome)
        if waiting:
            outcome.books["pending"] = len(waiting)
        return outcome


def random_probe(rng, source, until, predictable=False):
    """A `predictable` probe uses only values that the evaluator knows."""
    measure = rng.choice(("count", "sum", "gauge", "histogram", "latency", "until"))
    if measure == "until" and "ret" in source.partition(":")[0]:
        measure = "latency"
    numbers = NUMBERS
    if measure == "until":
        numbers += (LATENCY,)
    elif rng.random() < 0.4:
        numbers += (LATENCY, *AT_RETURN, *AT_RETURN)

    def pick(expressions):
        return rng.choice([each for each in expressions if each.value or not predictable])

    def comparison():
        if rng.random() < 0.3:
            return Comparison(pick(STRINGS), rng.choice(("==", "!=")), "/x")
        return Comparison(pick(numbers), rng.choice(list(COMPARISONS)), rng.randrange(9))

    def column():
        if rng.random() < 0.75:
            return Column(pick(numbers + STRINGS + OTHERS))
        expressions, rules = rng.choice(((numbers, NUMBER_MAP), (STRINGS, STRING_MAP)))
        return Column(pick(expressions), rules, rng.choice((None, "c")))

    return Probe(
        source,
        measure,
        value=pick(numbers) if measure in ("sum", "gauge", "histogram") else None,
        until=until,
        restart=rng.choice(("keep", "replace")),
        key=rng.choice((("arg1",), ("tid", "arg1"), ("comm", "arg1"))),
        clauses=[[comparison() for _ in range(rng.randint(1, 3))] for _ in range(rng.randrange(4))],
        labels={f"l{n}": column() for n in range(rng.choice((0, 1, 2, 3, 8)))},
        events={f"e{n}": column() for n in range(rng.choice((0, 0, 1, 4)))},
    )


def text_of(probes):
    """The text under `probes`, in which they are named r0, r1 and so on."""
    return "\n".join(f"r{n}: {json.dumps(probe.options)}" for n, probe in enumerate(probes))


def random_probes(rng, count, sources, until):
    """The text of so many random probes. Each source and `until` is written as in `kprobe: f`."""
    return text_of(random_probe(rng, rng.choice(sources), until) for _ in range(count))
