"""The table of `make test-programs`, its list of functions, and whether it passes."""

import re
from collections import Counter

from tests.programs.comparison import Kind
from tests.programs.probing import Mode

MOST_REFUSED = {Mode.COUNTED: 0.02, Mode.TIMED: 0.10}
LEAST_COMPARED = 10_000
_COMPARED = (Kind.RIGHT, Kind.BOOKED_LOSS, Kind.UNSEEN_RETURN, Kind.WRONG)
_LISTED = (Kind.HARMED, Kind.WRONG, Kind.UNSEEN_RETURN, Kind.REFUSED, Kind.BOOKED_LOSS, Kind.UNSTEADY)
# Each column counts the functions that have one of these verdicts in one of these modes.
COLUMNS = {
    "functions": (tuple(Kind), tuple(Mode)),
    "unsteady": ((Kind.UNSTEADY,), tuple(Mode)),
    "unprobed": ((Kind.UNPROBED,), (Mode.COUNTED,)),
    "compared": (_COMPARED, (Mode.COUNTED,)),
    "also timed": (_COMPARED, (Mode.TIMED,)),
    "wrong": ((Kind.WRONG,), tuple(Mode)),
    "refused counting": ((Kind.REFUSED,), (Mode.COUNTED,)),
    "refused timing": ((Kind.REFUSED,), (Mode.TIMED,)),
    "booked losses": ((Kind.BOOKED_LOSS, Kind.UNSEEN_RETURN), tuple(Mode)),
    "unseen returns": ((Kind.UNSEEN_RETURN,), tuple(Mode)),
    "harmed": ((Kind.HARMED,), tuple(Mode)),
}
_NAME_OR_NUMBER = re.compile(r"(?<!\S)(?!V8 )[^\s,;]*(?:[_/\d<]|\w\(|::|\w\.\w|[a-z][A-Z])[^\s,;]*(?<!:)")
_PLAIN_NAME = re.compile(r"\w+(?= in another file)")
_SEVERAL_NAMES = re.compile(r"X((,| as)? X)+")


def tally(verdicts):
    """The columns of one program, from its verdicts by mode and by function."""
    found = {
        column: {function for mode in modes for function, verdict in verdicts[mode].items() if verdict.kind in kinds}
        for column, (kinds, modes) in COLUMNS.items()
    }
    # A function may agree by chance in one mode, and prove unsteady in the other.
    for column in ("compared", "also timed"):
        found[column] -= found["unsteady"]
    return Counter({column: len(functions) for column, functions in found.items()})


def heading():
    return "  ".join([f"{'program':12}", *COLUMNS, "seconds"])


def row(name, numbers, seconds):
    return "  ".join([f"{name:12}", *(f"{numbers[column]:{len(column)},}" for column in COLUMNS), f"{seconds:7.0f}"])


def _without_names(message, function):
    general = _NAME_OR_NUMBER.sub("X", f"{message} ".replace(f" {function.name} ", " X "))
    return _SEVERAL_NAMES.sub("X", _PLAIN_NAME.sub("X", general))[:160].strip()


def reasons(results, mode):
    """Lines that count a mode's refusals by their message, with X for each name and number in it."""
    counts = Counter(
        _without_names(verdict.detail, function)
        for verdicts in results.values()
        for function, verdict in verdicts[mode].items()
        if verdict.kind is Kind.REFUSED
    )
    return [f"{count:7,}  {reason}" for reason, count in counts.most_common()]


def listing(verdicts):
    """A line for each function of one program that was not simply right, the worst first."""
    return "".join(
        f"{kind.value}\t{mode.value}\t{function}\t{verdict.detail}\n"
        for kind in _LISTED
        for mode in Mode
        for function, verdict in verdicts[mode].items()
        if verdict.kind is kind
    )


def failures(total, is_whole):
    """Why the numbers do not pass, if they do not. Only the whole set of programs must reach LEAST_COMPARED."""
    found = [f"{total[column]:,} functions {column}" for column in ("wrong", "harmed") if total[column]]
    for mode, most in MOST_REFUSED.items():
        share = total[f"refused {mode.value}"] / total["functions"]
        if share > most:
            found.append(f"{share:.1%} refused for {mode.value}, where {most:.0%} are allowed")
    if is_whole and total["compared"] < LEAST_COMPARED:
        found.append(f"only {total['compared']:,} functions compared, of {LEAST_COMPARED:,}")
    return found
