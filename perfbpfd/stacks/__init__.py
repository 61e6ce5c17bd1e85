"""User stacks: a child process unwinds the copies that programs send, and names their frames.

unwinder.py is the daemon's side. The other files run in the child, since they read files that anybody may have written.
"""
