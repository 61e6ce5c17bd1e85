"""Version 1 of the restart state, which is only read. Nothing here may change what it computes."""
