"""Prints its own traceback before each hit of stamp(), as a line of JSON. Any CPython from 3.9 on runs it."""

import asyncio
import ctypes
import itertools
import json
import os
import sys
import threading

# ctypes lets go of the GIL around a call into the first, and keeps it for the second.
library, holding = ctypes.CDLL(sys.argv[1]), ctypes.PyDLL(sys.argv[1])
numbers = itertools.count(1)


def report(what):
    """Returns the hit's number. The caller makes the hit, in the same line."""
    number, frame, frames = next(numbers), sys._getframe(1), []
    while frame:
        code = frame.f_code
        frames.insert(0, [getattr(code, "co_qualname", code.co_name), code.co_filename, frame.f_lineno])
        frame = frame.f_back
    os.write(1, json.dumps({"number": number, "what": what, "frames": frames}).encode() + b"\n")
    return number


class Cart:
    def __init__(self, is_reported=False):
        if is_reported:
            library.stamp(report("constructor"))

    def price(self):
        library.stamp(report("method"))
        holding.stamp(report("with the GIL"))


def größe():
    library.stamp(report("latin"))


def 価格():
    library.stamp(report("wide"))


def items():
    yield library.stamp(report("generator"))


async def serve():
    await asyncio.sleep(0)
    library.stamp(report("coroutine"))


def called_back():
    library.stamp(report("relayed"))


def deep(levels):
    return deep(levels - 1) if levels else library.stamp(report("deep"))


def construct():
    """Often enough for the interpreter to specialise the call."""
    for turn in range(2000):
        Cart(turn == 1999)


def main():
    Cart().price()
    größe()
    価格()
    sum(items())
    asyncio.run(serve())
    library.relay(ctypes.CFUNCTYPE(None)(called_back))
    deep(30)
    construct()
    for target in (Cart().price, construct):
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()
    # Each function is freed before the next is made, in the same memory.
    for turn in range(20):
        names = {"library": library, "report": report}
        exec(compile(f"def made_{turn:02}():\n    library.stamp(report('made'))", "<made>", "exec"), names)
        names.pop(f"made_{turn:02}")()
    # These differ only in their lines, or only in the middle of their names or paths.
    for turn in range(10):
        exec("\n" * turn + "library.stamp(report('moved'))")
    for turn in range(10):
        name, names = f"{'a' * 40}{turn}{'b' * 40}", {"library": library, "report": report}
        exec(f"def {name}(): library.stamp(report('long'))", names)
        names.pop(name)()
    for turn in range(10):
        exec(compile("library.stamp(report('path'))", f"/{'a' * 70}{turn}{'b' * 70}.py", "exec"))
    if not os.fork():
        Cart().price()
        os._exit(0)
    os.wait()


main()
