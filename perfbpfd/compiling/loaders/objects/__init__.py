"""Compiled objects: libbpf relocates one in a child process, and the daemon loads the result."""
