"""Node, whose code has frame pointers and gets its names from a perf map."""
