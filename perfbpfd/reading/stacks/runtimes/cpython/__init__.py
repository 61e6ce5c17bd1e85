"""CPython. Programs walk its frames at the hit (frames.h), and the unwinder names and places them."""
