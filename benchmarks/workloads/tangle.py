"""tangle.py LIBRARY RATE CALLS: calls the library's leaf() so often per second, by many paths through Python."""

import ctypes
import functools
import json
import random
import re
import sys
import time

leaf, rate, calls = ctypes.CDLL(sys.argv[1]).leaf, int(sys.argv[2]), int(sys.argv[3])
# Each calls a function from inside another part of the interpreter.
TURNS = (
    lambda then: sorted([0], key=lambda _: then()),
    lambda then: re.sub("a", lambda _: str(then()), "a"),
    lambda then: json.loads("{}", object_hook=lambda _: then()),
    lambda then: list(map(lambda _: then(), [0])),  # noqa: C417
    lambda then: sum(1 for _ in [0] if then()),
    lambda then: functools.reduce(lambda *_: then(), [0, 0]),
)

for made in range(1, calls + 1):
    call = leaf
    for turn in random.choices(TURNS, k=random.randrange(3)):
        call = functools.partial(turn, call)
    call()
    if made % (rate // 100) == 0:
        time.sleep(0.01)
