"""Reading executables and libraries.

Any container can supply such a file, so all of this runs in a child process without privileges, and with limits on its
time and memory. The daemon's side is `client`, `answers`, `handover` and `fatal_files`. It uses `libelf` itself for the
user's own BPF objects.
"""
