"""Where a function without unwind rules keeps its return address, worked out from its instructions.

`x86` and `arm64` decode what each instruction does to the stack, `layout` applies that to a frame, and `tracing`
follows every path through a function. They do without Capstone, which would add 10 MB to the unwinder.
"""
