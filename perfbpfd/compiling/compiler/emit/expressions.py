"""C for the nodes of the typed tree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.comparisons import emit_test
from perfbpfd.compiling.compiler.emit.routes import emit_route_number
from perfbpfd.compiling.compiler.emit.writer import Writer, c_type, literal
from perfbpfd.compiling.compiler.layout.records import SavedFields
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Fact, Operator

_FACTS = {
    Fact.CPU: "cpu_number()",
    Fact.FUNCTION_ADDRESS: "function_address(ctx)",
    Fact.GID_AND_UID: "gid_and_uid()",
    Fact.LATENCY: "latency",
    Fact.PID_AND_TID: "pid_and_tid()",
    Fact.SITE_ID: "SITE",
    Fact.TASK_ADDRESS: "task_address()",
    Fact.TIME: "now()",
    Fact.WALL_TIME: "now() + ONCE(A->wall_clock_offset)",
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
    Operator.EQUAL: "==",
}
# For each division: its operator for unsigned numbers, and its macro for signed ones.
_DIVISIONS = {Operator.DIVIDE: ("/", "SIGNED_QUOTIENT"), Operator.REMAINDER: ("%", "SIGNED_REMAINDER")}
_SIZES_OF_NUMBERS = (1, 2, 4, 8)
_OFFSETS_OF_MEMBERS = range(1 << 14)


def _is_step_to_member(node: nodes.Operation) -> bool:
    """Whether it leads from the address of a struct to another inside it."""
    is_by_offset = isinstance(node.right, nodes.Literal) and node.right.number in _OFFSETS_OF_MEMBERS
    return node.operator is Operator.ADD and is_by_offset


@frozen
class Result:
    """A value that has been read, as C without side effects.

    `code` is a word, or the address from which bytes were read if they have one. `statuses` are words of which one is
    negative if a read on the way has failed.
    """

    code: str
    statuses: tuple[str, ...] = ()
    # It is NULL, or points to memory that is sure to be there.
    is_mapped: bool = False

    @property
    def fault(self) -> str:
        """C that is negative if the value could not be read."""
        distinct = list(dict.fromkeys(self.statuses))
        if len(distinct) > 1:
            return f"({' | '.join(distinct)})"
        return distinct[0] if distinct else "0"


class Expressions:
    """Writes the statements that read values, for one program."""

    def __init__(
        self,
        out: Writer,
        saved: Sequence[SavedFields],
        rooms: Mapping[nodes.Node, str],
        entries: Mapping[nodes.Node, int],
        saved_may_be_absent: bool = False,
    ) -> None:
        """`saved` says where the values that the start saved are in `F->call`.

        For the nodes that have them, `rooms` are their fields in the frame and `entries` their places in the table.
        """
        self._rooms = rooms
        self._entries = entries
        self.out = out
        self._saved = saved
        self._saved_may_be_absent = saved_may_be_absent
        # The values of the enclosing Let nodes, the innermost last.
        self._bound: list[Result] = []
        # The texts of cgroups that every run of the program has found by now.
        self._cgroup_texts: dict[nodes.Node, Result] = {}

    def may_be_absent(self, node: nodes.Node) -> bool:
        """Whether a value may be absent, here or when the start saved a part of it."""
        saved_parts = (part for part in node.walk() if isinstance(part, nodes.SavedWord | nodes.SavedBytes))
        return node.may_be_absent or (self._saved_may_be_absent and any(part.can_fail_itself for part in saved_parts))

    def store(self, node: nodes.Node, place: str) -> Result:
        """Read a word or bytes into a field of the frame."""
        if isinstance(node, nodes.Bytes):
            return self._bytes(node, place)
        assert isinstance(node, nodes.Word)
        result = self.word(node)
        self.out.add(f"{place} = {result.code};")
        return result

    def send_user_stack(self, stack: nodes.UserStack, key: str, ticket: str, weight: str) -> str:
        """Send it with an event's ticket, and a profile's weight and key's address. Returns the status's variable."""
        if stack.kept_as:
            return self.out.variable(f"SEND_KEPT_STACK({key}, {ticket}, {weight}, {self.word(stack.kept_as).code})")
        return self.out.variable(f"SEND_USER_STACK({key}, {ticket}, {weight}, {self._how_to_take(stack)})")

    def _how_to_take(self, stack: nodes.UserStack) -> str:
        """The arguments of the prelude's FILL_RECORD."""
        offsets = f"((struct task_offsets){{{', '.join(map(str, stack.offsets))}}})"
        returned = f"1, {self.word(stack.returned_from).code}" if stack.returned_from else "0, 0"
        positions = ", ".join(map(str, stack.pointers_at))
        is_bystander = self.word(stack.in_interrupt).code if stack.in_interrupt else "0"
        return ", ".join((offsets, returned, is_bystander, f"{stack.may_be_interpreted:d}", positions))

    def store_for_tests(self, node: nodes.Node, place: str) -> Result:
        """Like `store`, but a string in memory gets no mark if it is cut: a test goes on where the copy ends."""
        if isinstance(node, nodes.LoadString):
            return self._string(node, place, may_mark=False)
        return self.store(node, place)

    def word(self, node: nodes.Word) -> Result:
        """Read a word."""
        match node:
            case nodes.Literal(number):
                return Result(literal(number))
            case nodes.Builtin(Fact.CONTEXT_ADDRESS):
                return Result(self.out.hoisted("ctx_address", "PLAIN(ctx)"))
            case nodes.KnownAddress(offset=offset):
                return Result(self.out.variable(f"PLAIN({self._known_struct(node)}) + {offset}"), is_mapped=True)
            case nodes.KnownField(address, size):
                return self._computed(
                    f"PLAIN(KNOWN_FIELD(u{8 * size}, {self._known_struct(address)}, {address.offset}))"
                )
            case nodes.Builtin(Fact.USER_REGISTERS):
                return Result(self.out.variable(f"PLAIN({self._user_registers()})"), is_mapped=True)
            case nodes.Builtin(fact):
                return self._computed(_FACTS[fact])
            case nodes.UserRegister(offset):
                return self._computed(f"*(volatile u64 *)({self._user_registers()} + {offset})")
            case nodes.Mapped(address):
                return replace(self.word(address), is_mapped=True)
            case nodes.Datum():
                self.out.hoisted("table", "TABLE_IN_USE")
                return self._computed(f"TABLE({self._entries[node]})")
            case nodes.ContextField(offset, size):
                return self._computed(f"KNOWN_FIELD(u{8 * size}, ctx, {offset})")
            case nodes.RequestWord(position):
                return self._computed(f"R[{position}]")
            case nodes.ContextPointer(offset):
                return self._computed(f"KERNEL_WORD(PLAIN(ctx) + {offset})")
            case nodes.TaskField() | nodes.CpuField():
                return self._computed(self._field(node))
            case nodes.InInterrupt():
                return Result(self._in_interrupt(node))
            case nodes.OfTask(in_interrupt, value):
                status = self.out.hoisted("task_status", f"ABSENT_UNLESS_ZERO({self._in_interrupt(in_interrupt)})")
                of_task = self.word(value)
                return Result(of_task.code, (*of_task.statuses, status))
            case nodes.NameEnding(address):
                name = self.word(address)
                return self._computed(f"NAME_ENDING({name.code})", name)
            case nodes.InVector(vector, position):
                start = self.word(vector)
                peek = "PEEK_STRING_IN_VECTOR" if isinstance(node, nodes.StringInVector) else "PEEK_IN_VECTOR"
                status = self.out.variable(f"{peek}({start.code}, {position})")
                return Result(self.out.variable("word"), (*start.statuses, status))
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
            case nodes.UserStack():
                return self._computed("NEW_TICKET")
            case nodes.KeptStack(stack):
                return self._computed(f"KEEP_USER_STACK({self._how_to_take(stack)})")
            case nodes.NamedStack(stack, is_kept):
                return self._computed(f"NAME_USER_STACK({is_kept:d}, {self._how_to_take(stack)})")
            case nodes.SchedulerCount(macro, offsets):
                return self._computed(f"{macro}({self._task()}, {', '.join(map(str, offsets))})")
            case nodes.FailUnlessZero():
                return self._fail_unless_zero(node)
            case nodes.Unambiguous(value, is_untyped):
                whole = self.word(value)
                status = self.out.variable(f"UNTYPED_IF_AMBIGUOUS({whole.code})" if is_untyped else "0")
                return Result(whole.code, (*whole.statuses, status))
            case nodes.CgroupId(cgroup):
                cgroup_id, arguments = self._cgroup(cgroup)
                self.out.add(f"NAME_CGROUP({arguments});")
                return cgroup_id
            case nodes.CgroupNames() | nodes.PodText():
                return self._cgroup_text(node)
            case nodes.FarCgroup(operand) | nodes.UnitOf(operand):
                macro, of = "UNIT_OF" if isinstance(node, nodes.UnitOf) else "FAR_CGROUP", self.word(operand)
                return self._computed(f"{macro}({of.code})", of)
            case nodes.RouteNumber(address, routes):
                path, room = self.word(address), f"F->{self._rooms[node]}"
                status = self.out.variable(f"FOLD_PATH((void *){room}, {path.code})")
                return Result(emit_route_number(self.out, room, routes), (*path.statuses, status))
            case nodes.Spelled():
                return self._spelled(node)
            case tree.Holds():
                return self._holds(node)
            case tree.SameBytes():
                return self._same_bytes(node)
            case nodes.SavedWord(position, is_mapped=is_mapped):
                return replace(self._saved_value(position), is_mapped=is_mapped)
        raise NotImplementedError(node)

    def _computed(self, expression: str, *operands: Result) -> Result:
        """A new word, which has failed if any of its operands has."""
        statuses = tuple(status for operand in operands for status in operand.statuses)
        return Result(self.out.variable(expression), statuses)

    def _task(self) -> str:
        return self.out.hoisted("task", "typed_task()")

    def _known_struct(self, address: nodes.KnownAddress) -> str:
        """A variable that points to the struct, for the verifier too."""
        is_running = address.argument is None
        struct = self._task() if is_running else self.out.variable(f"KNOWN_FIELD(u64, ctx, {address.argument})")
        for offset in address.hops:
            struct = self.out.variable(f"KNOWN_FIELD(u64, {struct}, {offset})")
        return struct

    def _user_registers(self) -> str:
        return f"user_registers({self._task()})"

    def _field(self, node: nodes.TaskField | nodes.CpuField) -> str:
        if isinstance(node, nodes.CpuField):
            holder = f"(char *)OF_THIS_CPU({node.variable})"
        else:
            holder = self._task() if node.through is None else f"*(volatile u64 *)({self._task()} + {node.through})"
        return f"*(volatile u32 *)({holder} + {node.offset})"

    def _in_interrupt(self, node: nodes.InInterrupt) -> str:
        count, softirqs = self._field(node.count), self._field(node.softirqs) if node.softirqs else "0"
        code = f"IN_INTERRUPT_BESIDE_{node.own.name}({count} | {softirqs}, {node.hardirq_shift})"
        return self.out.hoisted("in_interrupt", code)

    def _load(self, address: Result, size: int) -> Result:
        if size in _SIZES_OF_NUMBERS:
            value = self.out.variable("0")
            status = self.out.variable(f"PEEK_NUMBER({value}, u{8 * size}, {address.code}, {address.is_mapped:d})")
            return Result(value, (*address.statuses, status))
        status = self.out.variable(f"PEEK(&word, {size}, {address.code})")
        value = self.out.variable(f"word & {literal((1 << 8 * size) - 1)}")
        return Result(value, (*address.statuses, status))

    def _operation(self, node: nodes.Operation) -> Result:
        left, right = self.word(node.left), self.word(node.right)
        kind, operand, status = c_type(node.signed), right.code, None
        if node.operator in _DIVISIONS:
            operator, macro = _DIVISIONS[node.operator]
            code = (
                f"{macro}({left.code}, {operand})" if node.signed else f"UNSIGNED({left.code}, {operator}, {operand})"
            )
            status = f"NO_RESULT_IF_ZERO((u64){operand})"
        else:
            if node.can_fail_itself:
                operand, status = f"({operand} & 63)", f"NO_RESULT_UNLESS_ZERO((u64){operand} >> 6)"
            code = f"({kind}){left.code} {_OPERATORS[node.operator]} ({kind}){operand}"
        if node.operator in (Operator.LESS, Operator.EQUAL):
            code = f"SETTLE({code})"
        if status and node.can_fail_itself:
            return self._computed(code, left, right, Result("", (self.out.variable(status),)))
        return replace(self._computed(code, left, right), is_mapped=left.is_mapped and _is_step_to_member(node))

    def _holds(self, node: tree.Holds) -> Result:
        subject, place = node.subject, f"F->{self._rooms.get(node)}"
        value = self.word(subject) if isinstance(subject, nodes.Word) else self.store_for_tests(subject, place)
        outcome = emit_test(self.out, subject, value.code, place, node.test, self._entries[node])
        statuses = (*value.statuses, outcome.status) if outcome.status else value.statuses
        return Result(self.out.variable(f"SETTLE(({outcome.holds}) != 0)"), statuses)

    def _same_bytes(self, node: tree.SameBytes) -> Result:
        room, size = f"F->{self._rooms[node]}", max(node.left.size, node.right.size)
        second = f"({room} + {size // WORD})"
        self.out.add(f"ZERO({room}, {2 * size});")
        left, right = self._bytes(node.left, room), self._bytes(node.right, second)
        same = self._computed(f"SETTLE(ARE_SAME({room}, {second}, {size}))", left, right)
        if not node.can_fail_itself:
            return same
        is_unknown = self.out.variable(f"-({same.code} & CUT_MARK({room}, {node.left.size}))")
        return Result(same.code, (*same.statuses, is_unknown))

    def _spelled(self, node: nodes.Spelled) -> Result:
        work = f"(void *)F->{self._rooms[node]}"
        if isinstance(node, nodes.PathText):
            operands = [self.word(node.path)]
            offsets = f"(struct path_offsets){{{', '.join(map(str, node.offsets))}}}"
            call = f"spell_path({work}, {operands[0].code}, {offsets}, ONCE(A->zero))"
        elif isinstance(node, nodes.SqlText):
            operands = [self.word(node.address)]
            call = f"FOLD_SQL({work}, {operands[0].code})"
        elif isinstance(node, nodes.CountedText):
            operands = [self.word(node.address), self.word(node.length)]
            call = f"spell_counted({work}, {operands[0].code}, {operands[1].code})"
        else:
            assert isinstance(node, nodes.ArgumentsText)
            operands = [self.word(node.start), self.word(node.end or nodes.Literal(0))]
            call = (
                f"spell_arguments({work}, {node.end is None:d}, {operands[0].code}, {operands[1].code}, ONCE(A->zero))"
            )
        status = Result("", (self.out.variable(f"SETTLE({call})"),))
        # After a failure it is NULL, so that all that cannot be read has one key.
        return self._computed(f"PLAIN({work}) & ~SIGN_OF({status.fault})", *operands, status)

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
        status = self.out.variable(f"SIGN_OF(NO_RESULT_UNLESS_ZERO({guard.code}))")
        return replace(value, statuses=(*guard.statuses, *value.statuses, status))

    def _cgroup(self, cgroup: nodes.KernfsNode) -> tuple[Result, str]:
        """A cgroup's id, and the arguments of the macros that name it."""
        if isinstance(cgroup.address, nodes.KnownAddress):
            struct = self._known_struct(cgroup.address)
            node, cgroup_id = (
                Result(f"PLAIN({struct})"),
                self._computed(f"KNOWN_FIELD(u64, {struct}, {cgroup.id_offset})"),
            )
        else:
            node = self.word(cgroup.address)
            cgroup_id = self._load(Result(f"{node.code} + {cgroup.id_offset}", node.statuses), WORD)
        offsets = f"{cgroup.parent_offset}, {cgroup.name_offset}"
        return cgroup_id, f"{node.code}, {cgroup_id.code}, {cgroup_id.fault}, {offsets}"

    def _cgroup_text(self, node: nodes.CgroupNames | nodes.PodText) -> Result:
        """The address of a cgroup's or a pod's names.

        It is found only once where that can be done: the verifier gives up on some 60 copies of the code that names.
        """
        if node in self._cgroup_texts:
            return self._cgroup_texts[node]
        cgroup_id, arguments = self._cgroup(node.cgroup)
        names = self.out.variable(f"CGROUP_NAMES({arguments})")
        if isinstance(node, nodes.PodText):
            status = self.out.variable("0")
            text = self._computed(f"POD_TEXT({names}, {node.offset}, {status})", cgroup_id, Result("", (status,)))
        else:
            text = self._computed(f"PLAIN({names})", cgroup_id)
        if not self.out.is_in_block and not self._bound:
            self._cgroup_texts[node] = text
        return text

    def _saved_value(self, position: int) -> Result:
        fields = self._saved[position]
        return Result(f"F->call.{fields.value}", (f"F->call.{fields.fault}",) if fields.fault else ())

    def _bytes(self, node: nodes.Bytes, place: str) -> Result:
        out = self.out
        match node:
            case nodes.LoadBytes(size, address, length):
                source = self.word(address)
                if length:
                    out.add(f"ZERO({place}, {size});")
                status = out.variable(f"PEEK({place}, {length or size}, {source.code})")
                return Result(source.code, (*source.statuses, status))
            case nodes.LoadString():
                return self._string(node, place, may_mark=True)
            case tree.KeyString(size, address):
                source = self.word(address)
                return Result("", (*source.statuses, out.variable(f"PEEK_KEY({place}, {size}, {source.code})")))
            case nodes.Joined(_, words):
                results = [self.store(word, f"{place}[{number}]") for number, word in enumerate(words)]
                return Result("", tuple(status for result in results for status in result.statuses))
            case nodes.ChoiceOfBytes():
                return self._choice_of_bytes(node, place)
            case nodes.LetForBytes(_, value, body):
                self._bound.append(self.word(value))
                statuses = self._bytes(body, place).statuses
                return Result("", self._bound.pop().statuses + statuses)
            case nodes.TaskName(size, offset):
                if offset is None:
                    out.add(f"get_comm({place}, {size});")
                else:
                    for word in range(size // WORD):
                        out.add(f"{place}[{word}] = *(volatile u64 *)({self._task()} + {offset + WORD * word});")
                return Result("")
            case nodes.KernelStack(size, caller=caller) if caller:
                filled = out.variable(f"get_stack(ctx, {place} + 1, {size - WORD}, 0)")
                out.add(f"{place}[0] = {place}[1];")
                self.store(caller, f"{place}[1]")
                return Result("", (filled,))
            case nodes.KernelStack(size, may_be_empty, asks_task):
                filled = out.variable(f"get_stack(ctx, {place}, {size}, 0)")
                if asks_task:
                    out.add(f"if (!{filled}) {filled} = get_task_stack({self._task()}, {place}, {size}, 0);")
                return Result("", (filled if may_be_empty else out.variable(f"{filled} - 1"),))
            case nodes.SavedBytes():
                return self._saved_bytes(node, place)
        raise NotImplementedError(node)

    def _string(self, node: nodes.LoadString, place: str, may_mark: bool) -> Result:
        source = self.word(node.address)
        self.out.add(f"ZERO({place}, {node.size});")
        peek = "PEEK_MARKED_STRING" if may_mark and node.longest is None else "PEEK_STRING"
        size = node.size if node.longest is None else node.longest + 1
        return Result(source.code, (*source.statuses, self.out.variable(f"{peek}({place}, {size}, {source.code})")))

    def _choice_of_bytes(self, node: nodes.ChoiceOfBytes, place: str) -> Result:
        condition, status = self.word(node.condition), self.out.variable("0")
        for opening, branch in ((f"if ({condition.code})", node.if_true), ("else", node.if_false)):
            with self.out.block(opening):
                if branch.size < node.size:
                    self.out.add(f"ZERO({place}, {node.size});")
                self.out.add(f"{status} = {self._bytes(branch, place).fault};")
        # The verifier must not know which branch has filled the place.
        self.out.add(f"SETTLE_WORDS({place}, {node.size});")
        if not node.can_fail:
            return Result("")
        return Result("", (*condition.statuses, self.out.variable(f"SETTLE({status})")))

    def _saved_bytes(self, node: nodes.SavedBytes, place: str) -> Result:
        saved = self._saved_value(node.position)
        if node.is_read_again:
            address = f"F->call.{self._saved[node.position].address}"
            # Only user memory can have been paged in since.
            with self.out.block(f"if (FAILED({saved.fault}) && !IS_IN_KERNEL({address}))"):
                peek = "PEEK_MARKED_STRING" if node.may_be_cut else "PEEK_STRING"
                self.out.add(f"{saved.fault} = {peek}({saved.code}, {node.size}, {address});")
        self.out.add(f"COPY({place}, {saved.code}, {node.size});")
        return Result("", saved.statuses)
