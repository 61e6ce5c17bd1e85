"""The parts of a running daemon and of its live probes."""
