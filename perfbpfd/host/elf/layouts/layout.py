"""What is known of a frame at one instruction, and how an instruction changes that."""

from __future__ import annotations

from typing import NamedTuple

from perfbpfd.host.elf.layouts.steps import Effect


class Layout(NamedTuple):
    """Each number is a distance from the frame's address, which is the caller's stack pointer. None is unknown."""

    # Where the stack pointer and the frame pointer point.
    sp: int | None = None
    fp: int | None = None
    # Where the caller's frame pointer is saved, and whether its register still has it.
    fp_at: int | None = None
    has_callers_fp: bool = False
    # The same for the return address and the link register.
    return_at: int | None = None
    has_link: bool = False
    is_outermost: bool = False

    @property
    def leads_to_caller(self) -> bool:
        is_located = self.sp is not None or self.fp is not None
        return is_located and (self.return_at is not None or self.has_link)

    @property
    def has_frame_pointer(self) -> bool:
        """Whether the frame pointer points to the caller's, as the convention has it."""
        return self.fp is not None and self.fp == self.fp_at

    def shared_with(self, other: Layout) -> Layout:
        """What holds where two paths meet."""
        sp, fp, fp_at, return_at = (
            mine if mine == theirs else None
            for mine, theirs in (
                (self.sp, other.sp),
                (self.fp, other.fp),
                (self.fp_at, other.fp_at),
                (self.return_at, other.return_at),
            )
        )
        has_callers_fp, has_link = self.has_callers_fp and other.has_callers_fp, self.has_link and other.has_link
        return Layout(sp, fp, fp_at, has_callers_fp, return_at, has_link)

    def _with_sp(self, sp: int | None) -> Layout:
        """What was saved below the new stack pointer is given up."""
        fp_at, return_at = (None if at is None or (sp is not None and at < sp) else at for at in self._saved)
        return self._replace(sp=sp, fp_at=fp_at, return_at=return_at)

    @property
    def _saved(self) -> tuple[int | None, int | None]:
        return self.fp_at, self.return_at

    def after(self, effect: Effect, number: int) -> Layout:
        if self.is_outermost:
            return self
        place = None if self.sp is None else self.sp + number
        match effect:
            case Effect.MOVE_SP:
                return self._with_sp(place)
            case Effect.SP_FROM_FP:
                return self._with_sp(None if self.fp is None else self.fp + number)
            case Effect.CHANGE_SP:
                return self._with_sp(None)
            case Effect.FP_FROM_SP:
                return self._replace(fp=place, has_callers_fp=False)
            case Effect.SAVE_FP:
                return self._replace(fp_at=place) if self.has_callers_fp and self.fp_at is None else self
            case Effect.SAVE_LINK:
                return self._replace(return_at=place) if self.has_link and self.return_at is None else self
            case Effect.LOAD_FP if place is not None and place == self.fp_at:
                return self._replace(fp=None, fp_at=None, has_callers_fp=True)
            case Effect.LOAD_LINK if place is not None and place == self.return_at:
                return self._replace(return_at=None, has_link=True)
            case Effect.LOAD_LINK | Effect.CHANGE_LINK:
                return self._replace(has_link=False)
            case Effect.CLEAR_FP if self in AT_ENTRY.values():
                return OUTERMOST
        return self._replace(fp=None, has_callers_fp=False)


UNKNOWN, OUTERMOST = Layout(), Layout(is_outermost=True)
# By machine, at a function's first instruction.
AT_ENTRY = {
    "x86_64": Layout(sp=-8, has_callers_fp=True, return_at=-8),
    "aarch64": Layout(sp=0, has_callers_fp=True, has_link=True),
}
# The frame pointer points to the caller's, and the return address follows that.
WITH_FRAME_POINTER = Layout(fp=-16, fp_at=-16, return_at=-8)
