"""Child processes, which do the work that may crash, hang or be taken over by what it reads.

The daemon holds a `process.Child`, and the child a `connection.Connection`. Both send records, which `codec` turns
into plain data. The child gives up its privileges with `kernel.confinement`.
"""
