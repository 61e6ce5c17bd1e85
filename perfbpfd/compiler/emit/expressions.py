"""C for the nodes of the typed tree."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.frozen import frozen
from perfbpfd.compiler.emit.writer import Writer, literal
from perfbpfd.compiler.layout.records import SavedFields
from perfbpfd.language import nodes
from perfbpfd.language.layout import WORD
from perfbpfd.language.nodes import Fact, Operator

_FACTS = {
    Fact.CPU: "cpu_number()",
    Fact.FUNCTION_ADDRESS: "function_address(ctx)",
    Fact.GID_AND_UID: "gid_and_uid()",
    Fact.LATENCY: "latency",
    Fact.PID_AND_TID: "pid_and_tid()",
    Fact.SITE_ID: "SITE",
    Fact.TASK_ADDRESS: "task_address()",
    Fact.TIME: "now()",
}
_OPERATORS = {
    Operator.ADD: "+",
    Operator.SUBTRACT: "-",
    Operator.MULTIPLY: "*",
    Operator.AND: "&",
    Operator.OR: "|",
    Operator.XOR: "^",
    Operator.SHIFT_LEFT: "<<",
    Operator.SHIFT_RIGHT: ">>",
    Operator.LESS: "<",
}


@frozen
class Result:
    """A value that has been read, as C without side effects.

    `code` is a word, or the address from which bytes were read if they have one. `statuses` are words of which one is
    negative if a read on the way has failed.
    """

    code: str
    statuses: tuple[str, ...] = ()

    @property
    def fault(self) -> str:
        """C that is negative if the value could not be read."""
        distinct = list(dict.fromkeys(self.statuses))
        if len(distinct) > 1:
            return f"({' | '.join(distinct)})"
        return distinct[0] if distinct else "0"


def c_type(signed: bool) -> str:
    return "s64" if signed else "u64"


class Expressions:
    """Writes the statements that read values, for one program."""

    def __init__(self, out: Writer, saved: Sequence[SavedFields]) -> None:
        """`saved` says where the values that the start saved are in `F->call`."""
        self.out = out
        self._saved = saved
        # The values of the enclosing Let nodes, the innermost last.
        self._bound: list[Result] = []

    def store(self, node: nodes.Node, place: str) -> Result:
        """Read a word or bytes into a field of the frame."""
        if isinstance(node, nodes.Bytes):
            return self._bytes(node, place)
        assert isinstance(node, nodes.Word)
        result = self.word(node)
        self.out.add(f"{place} = {result.code};")
        return result

    def word(self, node: nodes.Word) -> Result:
        """Read a word."""
        match node:
            case nodes.Literal(number):
                return Result(literal(number))
            case nodes.Builtin(Fact.CONTEXT_ADDRESS):
                return Result(self.out.hoisted("ctx_address", "PLAIN(ctx)"))
            case nodes.Builtin(fact):
                return self._computed(_FACTS[fact])
            case nodes.ContextField(offset, size):
                return self._computed(f"CONTEXT_FIELD(u{8 * size}, {offset})")
            case nodes.ContextPointer(offset):
                return self._computed(f"PLAIN_AT(ctx + {offset})")
            case nodes.TaskField(offset, through):
                holder = self._task() if through is None else f"*(volatile u64 *)({self._task()} + {through})"
                return self._computed(f"*(volatile u32 *)({holder} + {offset})")
            case nodes.Load(address, size):
                return self._load(self.word(address), size)
            case nodes.Narrow(operand, size, signed):
                wide = self.word(operand)
                return self._computed(f"({'s' if signed else 'u'}{8 * size}){wide.code}", wide)
            case nodes.SwapBytes16(operand):
                unswapped = self.word(operand)
                return self._computed(f"__builtin_bswap16({unswapped.code})", unswapped)
            case nodes.Operation():
                return self._operation(node)
            case nodes.Choice():
                return self._choice(node)
            case nodes.Let():
                return self._let(node)
            case nodes.Bound():
                return self._bound[-1]
            case nodes.FailUnlessZero():
                return self._fail_unless_zero(node)
            case nodes.CgroupId(cgroup):
                cgroup_id, _ = self._cgroup(cgroup)
                return cgroup_id
            case nodes.CgroupNames(cgroup):
                cgroup_id, names = self._cgroup(cgroup)
                return self._computed(f"PLAIN({names})", cgroup_id)
            case nodes.SavedWord(position):
                return self._saved_value(position)
        raise NotImplementedError(node)

    def _computed(self, expression: str, *operands: Result) -> Result:
        """A new word, which has failed if any of its operands has."""
        statuses = tuple(status for operand in operands for status in operand.statuses)
        return Result(self.out.variable(expression), statuses)

    def _task(self) -> str:
        return self.out.hoisted("task", "typed_task()")

    def _load(self, address: Result, size: int) -> Result:
        status = self.out.variable(f"PEEK(&word, {size}, {address.code})")
        value = self.out.variable("word" if size == WORD else f"word & {literal((1 << 8 * size) - 1)}")
        return Result(value, (*address.statuses, status))

    def _operation(self, node: nodes.Operation) -> Result:
        left, right = self.word(node.left), self.word(node.right)
        kind = c_type(node.signed)
        return self._computed(f"({kind}){left.code} {_OPERATORS[node.operator]} ({kind}){right.code}", left, right)

    def _choice(self, node: nodes.Choice) -> Result:
        condition = self.word(node.condition)
        chosen = self.out.variable("0")
        branches_can_fail = node.if_true.can_fail or node.if_false.can_fail
        status = self.out.variable("0") if branches_can_fail else None
        for opening, branch in ((f"if ({condition.code})", node.if_true), ("else", node.if_false)):
            with self.out.block(opening):
                result = self.word(branch)
                self.out.add(f"{chosen} = {result.code};")
                if status:
                    self.out.add(f"{status} = {result.fault};")
        statuses = condition.statuses
        if status:
            statuses += (self.out.variable(f"SETTLE({status})"),)
        return Result(self.out.variable(f"SETTLE({chosen})"), statuses)

    def _let(self, node: nodes.Let) -> Result:
        value = self.word(node.value)
        self._bound.append(value)
        body = self.word(node.body)
        self._bound.pop()
        return Result(body.code, value.statuses + body.statuses)

    def _fail_unless_zero(self, node: nodes.FailUnlessZero) -> Result:
        guard, value = self.word(node.guard), self.word(node.value)
        # Of a number and its negation one is negative, unless it is 0.
        status = self.out.variable(f"{guard.code} | -{guard.code}")
        return Result(value.code, (*guard.statuses, *value.statuses, status))

    def _cgroup(self, cgroup: nodes.KernfsNode) -> tuple[Result, str]:
        """A cgroup's id, and a variable that points to its names."""
        node = self.word(cgroup.address)
        cgroup_id = self._load(Result(f"{node.code} + {cgroup.id_offset}", node.statuses), WORD)
        offsets = f"{cgroup.parent_offset}, {cgroup.name_offset}"
        names = self.out.variable(f"CGROUP_NAMES({node.code}, {cgroup_id.code}, {cgroup_id.fault}, {offsets})")
        return cgroup_id, names

    def _saved_value(self, position: int) -> Result:
        fields = self._saved[position]
        return Result(f"F->call.{fields.value}", (f"F->call.{fields.fault}",) if fields.fault else ())

    def _bytes(self, node: nodes.Bytes, place: str) -> Result:
        out = self.out
        match node:
            case nodes.LoadBytes(size, address):
                source = self.word(address)
                return Result(source.code, (*source.statuses, out.variable(f"PEEK({place}, {size}, {source.code})")))
            case nodes.LoadString(size, address, longest):
                source = self.word(address)
                out.add(f"ZERO({place}, {size});")
                status = out.variable(
                    f"PEEK_STRING({place}, {size if longest is None else longest + 1}, {source.code})"
                )
                return Result(source.code, (*source.statuses, status))
            case nodes.TaskName(size, offset):
                if offset is None:
                    out.add(f"get_comm({place}, {size});")
                else:
                    for word in range(size // WORD):
                        out.add(f"{place}[{word}] = *(volatile u64 *)({self._task()} + {offset + WORD * word});")
                return Result("")
            case nodes.KernelStack(size, may_be_empty, asks_task):
                length = out.variable(f"get_stack(ctx, {place}, {size}, 0)")
                if asks_task:
                    out.add(f"if (!{length}) {length} = get_task_stack({self._task()}, {place}, {size}, 0);")
                return Result("", (length if may_be_empty else out.variable(f"{length} - 1"),))
            case nodes.SavedBytes():
                return self._saved_bytes(node, place)
        raise NotImplementedError(node)

    def _saved_bytes(self, node: nodes.SavedBytes, place: str) -> Result:
        saved = self._saved_value(node.position)
        if node.is_read_again:
            address = f"F->call.{self._saved[node.position].address}"
            # Only user memory can have been paged in since.
            with self.out.block(f"if (FAILED({saved.fault}) && !IS_IN_KERNEL({address}))"):
                self.out.add(f"{saved.fault} = read_user_string({saved.code}, {node.size}, {address});")
        self.out.add(f"COPY({place}, {saved.code}, {node.size});")
        return Result("", saved.statuses)
