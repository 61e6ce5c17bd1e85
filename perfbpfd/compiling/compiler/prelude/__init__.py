"""The prelude: the C macros that generated programs are made of, with one header per subject.

A constant that Python needs too is defined in Python, and reaches the headers from here.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from perfbpfd.compiling.compiler.check.constants import PRINTED_STRING_SIZE
from perfbpfd.compiling.compiler.description import CELL_IN_WORK, DEFAULT_TIMEOUT, NO_TIMEOUT_NS, MapId, SlotState
from perfbpfd.compiling.compiler.layout import filter_table, items, requests
from perfbpfd.compiling.compiler.layout.frames import MOST_PIECES, SPELLING_SIZE
from perfbpfd.compiling.compiler.layout.probe import CGROUP_WORK_SIZE, SHARED_BLOCKS
from perfbpfd.compiling.compiler.layout.records import STRING_PIECE
from perfbpfd.compiling.compiler.layout.stacks import PIECE, WORK_WORDS
from perfbpfd.compiling.compiler.routines import FIRST_ROUTINE_CALL, Routine
from perfbpfd.compiling.compiler.tree import SEARCHED_SIZE
from perfbpfd.probes.decoders.string import CUT
from perfbpfd.probes.language import cgroups, routes
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.protocols import protocols
from perfbpfd.probes.protocols.base import VALUES, Common
from perfbpfd.reading.stacks import record, rule_table
from perfbpfd.reading.stacks.runtimes import in_kernel

# Each may use those before it.
_HEADERS = (
    "helpers.h",
    "memory.h",
    "arithmetic.h",
    "routines.h",
    "interrupts.h",
    "spelling.h",
    "folding.h",
    "books.h",
    "scratch.h",
    "filters.h",
    "series.h",
    "calls.h",
    "nesting.h",
    "skips.h",
    "split.h",
    "items.h",
    "cgroups.h",
    "pods.h",
    "peers.h",
    "native_stacks.h",
)
# These take a while to compile, so a source has them only if it defines WITH_REQUESTS.
_REQUEST_HEADERS = ("connections.h", "parsing.h", "reading.h", "following.h", "hooks.h", "datagrams.h")
_OF_REQUESTS = (
    "OTHER_SIZE",
    "TLS_CALL_SIZE",
    "CONNECTION_SIZE",
    "WORK_SIZE",
    "PROTOCOL_WORDS",
    "KEEPS_TEXT",
    "KEEPS_SIZE",
)
# No key is likely to be this number, or the next.
_CELL_SALT = 0xA5C3_96E1_7B2D_48F6
_OF_RULE_TABLE = (
    *("INDEX_BITS", "TAG_BITS", "KIND_BITS", "SIZE_BITS", "DISTANCE_BITS"),
    *("MULTIPLIER", "FROM_FRAME_POINTER", "OUTERMOST", "IN_INTERPRETER"),
    *("DESCRIBED_AT", "DESCRIBED_WORDS", "RUNTIMES_AT"),
)


def _constants() -> dict[str, int]:
    return {
        **{f"{each.name}_MAP": each.value for each in MapId},
        **{f"SLOT_{each.name}": each.value for each in SlotState},
        "ASKS_FOR_SIGN": filter_table.ASKS_FOR_SIGN,
        "CHUNK_ROOM": filter_table.CHUNK_ROOM,
        "CHUNK_LENGTH": filter_table.CHUNK_LENGTH,
        "MOST_CHUNKS": filter_table.MOST_CHUNKS,
        "CGROUP_PATH_SIZE": cgroups.PATH_SIZE,
        "CGROUP_UNIT_SIZE": cgroups.UNIT_SIZE,
        "CGROUP_DEEPEST": cgroups.DEEPEST,
        "CGROUP_ESCAPE": ord(cgroups.ESCAPE),
        "CGROUP_WORK_SIZE": CGROUP_WORK_SIZE,
        "SEARCHED_SIZE": SEARCHED_SIZE,
        "MOST_PIECES": MOST_PIECES,
        "SPELLING_SIZE": SPELLING_SIZE,
        "CUT": CUT,
        "TEXT_HASH_FACTOR": routes.HASH_FACTOR,
        "CELL_IN_WORK": CELL_IN_WORK,
        "CELL_SALT": _CELL_SALT,
        "NO_TIMEOUT": NO_TIMEOUT_NS,
        "LONGEST_HIDING": round(DEFAULT_TIMEOUT * 1e9),
        "LONGEST_KEY": PRINTED_STRING_SIZE - 1,
        "PIECE_WORDS": STRING_PIECE // WORD,
        "SHARED_BLOCKS": SHARED_BLOCKS,
        "MOST_STACK_BYTES": record.MOST_BYTES,
        "RED_ZONE": record.RED_ZONE,
        "MOST_RETURNS": record.MOST_RETURNS,
        "MOST_WALKED": record.MOST_WALKED,
        "ADDRESS_BITS": record.ADDRESS_BITS,
        "MOST_INTERPRETED": record.MOST_INTERPRETED,
        "STACK_PIECE": PIECE,
        "STACK_WORK_WORDS": WORK_WORDS,
        "HOLDER_IS_GROUP": items.HOLDER_IS_GROUP,
        "STACK_IS_UNIQUE": items.STACK_IS_UNIQUE,
        **{f"KEEPER_{each.name}": each.value for each in items.KeeperCommand},
        "FIRST_ROUTINE_CALL": FIRST_ROUTINE_CALL,
        **{f"ROUTINE_{each.name}": each.value for each in Routine},
        **{name: getattr(requests, name) for name in _OF_REQUESTS},
        **{f"REQUEST_{each.name}": each.value for each in Common},
        "REQUEST_VALUES": VALUES,
        "RULE_BITS": rule_table.RULE_BITS,
        **{f"RULE_{name}": getattr(rule_table, name) for name in _OF_RULE_TABLE},
    }


def _suffix_test(macro: str, suffixes: Iterable[str]) -> str:
    """A macro that tells from the last 8 bytes of a name whether it has one of these suffixes."""
    tests = []
    for suffix in suffixes:
        bits_before = 8 * (WORD - len(suffix))
        tests.append(f"(ending) >> {bits_before} == {int.from_bytes(suffix.encode(), 'little'):#x}")
    return f"#define {macro}(ending) ({' || '.join(tests)})"


@functools.cache
def prelude() -> str:
    """The whole text that goes before generated programs."""
    lines = ["/* Constants, generated from the compiler's own. */"]
    lines += (f"#define {name} {value:#x}" for name, value in _constants().items())
    lines.append(_suffix_test("ENDS_AS_SLICE", [cgroups.SLICE_SUFFIX]))
    lines.append(_suffix_test("ENDS_AS_UNIT", cgroups.UNIT_SUFFIXES))
    lines.append(f"struct {record.DESCRIPTION.name} {{ u64 {', '.join(record.DESCRIPTION.fields)}; }};")
    *headers, sending = (Path(__file__).with_name(name).read_text() for name in (*_HEADERS, "stacks.h"))
    for_requests = [(Path(__file__).with_name("requests") / name).read_text() for name in _REQUEST_HEADERS]
    for_requests += (protocol.header() for protocol in protocols().values())
    return "\n".join(
        (*lines, "", *headers, in_kernel.header(), sending, "#ifdef WITH_REQUESTS", *for_requests, "#endif")
    )
