"""Reading executables and libraries.

Any container can supply such a file, so all of this runs in a child process with limits on its time and memory.
The daemon itself imports only `client` and `answers`.
"""
