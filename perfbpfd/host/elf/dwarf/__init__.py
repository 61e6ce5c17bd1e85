"""What a binary's debug information (DWARF) says of its functions, types and variables. elfutils' libdw parses it.

Nothing is indexed. `search` finds the few entries that a question needs by their bytes, so a large file costs only
what is used of it.
"""
