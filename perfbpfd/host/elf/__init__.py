"""Reading executables and libraries.

Any container can supply such a file, so all of this runs in a child process with limits on its time and memory.
The daemon reads them only through `client` and `answers`. It uses `libelf` itself for the user's own BPF objects.
"""
