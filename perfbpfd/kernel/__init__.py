"""The kernel's ABI, with no policy."""
