"""The kernel's ABI: system calls, and their structs and constants. Nothing here decides when or why to use them."""
