"""User stacks: a child process unwinds the copies that programs send, and names their frames.

unwinder.py, run.py and lookups.py are the daemon's side. messages.py, mappings.py, record.py and rule_table.py are
formats that both sides use. The other files run in the child, since they read files that anybody may have written.
"""
