"""The profile of `outstanding`: the stacks at which its items began, weighted by what is still outstanding."""

from __future__ import annotations

import heapq
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from perfbpfd.base.errors import HostError
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.layout.items import ItemsLayout
from perfbpfd.outputs.export.profile import LOST, OVERFLOW, Frame, HeldStack, Profile, Stack, scaled
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.columns import LabelSet, label_set
from perfbpfd.reading.readers.item_tables import SUM, ItemTables, Row
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.profile import IN_USER_CODE, PackedFrames, kernel_stack_in, profile_of
from perfbpfd.reading.stacks.messages import Counted, PackedStack, frame_ids


class StackNames:
    """The user stack behind each id that programs have sent. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stacks: dict[int, PackedStack] = {}
        # Many ids may have one stack, which is kept once.
        self._distinct: dict[PackedStack, PackedStack] = {}
        # Profiles that are being served share this, so nothing is ever taken out of it. It is replaced.
        self._frames: dict[int, Frame] = {}
        # The ids that have come since the last `take_recent`.
        self._recent: set[int] = set()

    def add(self, counted: Counted, frames: Mapping[int, Frame]) -> None:
        """Take in a stack, whose key is its id."""
        stack_id, stack = int.from_bytes(counted.key, "little"), next(iter(counted.weights))
        with self._lock:
            if stack not in self._distinct:
                self._frames.update((each, frames[each]) for each in frame_ids(stack))
            self._stacks[stack_id] = self._distinct.setdefault(stack, stack)
            self._recent.add(stack_id)

    def take_recent(self) -> set[int]:
        with self._lock:
            recent, self._recent = self._recent, set()
        return recent

    def keep_only(self, ids: set[int]) -> None:
        """Forget all stacks but these, and those that have come since `take_recent`."""
        with self._lock:
            self._stacks = {each: stack for each, stack in self._stacks.items() if each in ids or each in self._recent}
            in_use = {stack: stack for stack in self._stacks.values()}
            if 2 * len(in_use) < len(self._distinct):
                self._distinct = in_use
                self._frames = {each: self._frames[each] for stack in in_use for each in frame_ids(stack)}

    def look_up(self, ids: Iterable[int]) -> tuple[dict[int, PackedStack], Mapping[int, Frame]]:
        """The stacks of those of these ids that have one, and their frames."""
        with self._lock:
            return {each: self._stacks[each] for each in ids if each in self._stacks}, self._frames


def _within(weights: Mapping[HeldStack, int], max_stacks: int) -> Counter[HeldStack]:
    """The heaviest stacks, with all others in the overflow."""
    stacks = (stack for stack in weights if stack not in (LOST, OVERFLOW))
    kept = Counter({stack: weights[stack] for stack in heapq.nlargest(max_stacks, stacks, key=weights.__getitem__)})
    kept[LOST] = weights.get(LOST, 0)
    kept[OVERFLOW] = sum(weights.values()) - kept.total()
    return kept


@frozen
class ItemsReading:
    """What the loop hands to the thread that makes the profile. `labels` are those of the accounts, by their ids."""

    spec: ProbeSpec
    tables: ItemTables
    labels: Mapping[int, LabelSet]
    stacks: StackNames
    began: float

    def profile(self, names: HostNames, older: float = 0.0) -> Profile:
        """With `older`, only of the items that began at least so many seconds ago. Raises HostError."""
        assert self.spec.profile
        without_stack_at = self.tables.layout.account.struct.position("without_stack")
        of_old = self.tables.weights_before(time.monotonic_ns() - round(older * 1e9)) if older else None
        accounts, groups = self.tables.accounts(), self.tables.groups()
        if self.tables.is_closed:
            raise HostError("the probe has just been changed", "ask again")
        if of_old is None:
            of_groups = {group_id: row[SUM] for group_id, row in groups.items()}
            without_stack = sum(row[without_stack_at] for row in accounts.values())
        else:
            of_groups = {group_id: of_old.get(group_id, 0) for group_id in groups}
            without_stack = sum(of_old.get(account_id, 0) for account_id in accounts)
        # A stack is sent before its group is made, so by now each is on its way.
        names.unwinder.flush()
        weights: Counter[HeldStack] = Counter()
        for group_id, stack in self._stacks_of(groups, accounts, names):
            weights[stack] += of_groups[group_id]
        if self.spec.sample > 1:
            weights = Counter(dict(scaled(+weights, weights.total() + without_stack)))
        else:
            weights[OVERFLOW] += without_stack
        return profile_of(self.spec, _within(+weights, self.spec.profile.max_stacks), None, self.began)

    def _stacks_of(
        self, groups: Mapping[int, Row], accounts: Mapping[int, Row], names: HostNames
    ) -> Iterator[tuple[int, HeldStack | Stack]]:
        """The labels and the frames of each group whose owner lives."""
        assert self.spec.profile
        layout: ItemsLayout = self.tables.layout
        since_at, account_at, stack_at = map(layout.group.struct.position, ("since", "account", "stack"))
        user_stacks, frames = self.stacks.look_up(row[stack_at] for row in groups.values())
        columns, known = layout.account.format.columns, self.labels
        labels = {each: known.get(each) or label_set(columns, row, names) for each, row in accounts.items()}
        for group_id, row in groups.items():
            if row[account_at] not in labels:
                continue
            kernel = kernel_stack_in(layout.group.format.columns, row, row[since_at], names)
            if not self.spec.profile.has_user:
                yield group_id, LOST if kernel is None else (labels[row[account_at]], kernel or (IN_USER_CODE,))
            elif (user := user_stacks.get(row[stack_at])) is None:
                yield group_id, LOST
            else:
                yield group_id, (labels[row[account_at]], PackedFrames(user, kernel or (), frames))
