"""The third pass: from a typed tree and its layout to C. It decides nothing that could fail.

Only numbers and names of the compiler's own go into the C, never a word of the configuration. The macros that it
uses are in compiler/prelude/.
"""
