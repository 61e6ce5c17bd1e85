"""Keeping probes in the kernel: the engine, the parts of a probe, and what outlives the process."""
