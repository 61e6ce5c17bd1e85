"""Makes garbage, and prints for each generation how often and for how many seconds Python has collected it.

It begins at the first line of its input, or at the end of that. It collects nothing afterwards.
"""

import gc
import json
import os
import sys
import time

gc.disable()
counts, seconds, began = [0, 0, 0], [0.0, 0.0, 0.0], [0.0]


def note(phase, info):
    if phase == "start":
        began[0] = time.monotonic()
    else:
        counts[info["generation"]] += 1
        seconds[info["generation"]] += time.monotonic() - began[0]


print("waiting", flush=True)
sys.stdin.readline()
gc.callbacks.append(note)
gc.enable()
kept = [[] for _ in range(int(sys.argv[1]))]
for generation in (0, 1, 2, 2):
    gc.collect(generation)
gc.disable()
print(json.dumps({"counts": counts, "seconds": seconds}), flush=True)
os._exit(0)
