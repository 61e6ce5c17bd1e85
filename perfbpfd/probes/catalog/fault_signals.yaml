probes:
  fault_signals:
    help: Processes that crashed, by the signal that killed them
    # The last thread of a process calls these as it exits, so a signal that was handled does not count.
    any:
      - function: acct_process
        # SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS.
        filter: >-
          task.signal.group_exit_code & 0x7f >= 4,
          task.signal.group_exit_code & 0x7f <= 8 || task.signal.group_exit_code & 0x7f == 11
          || task.signal.group_exit_code & 0x7f == 31
      - function: disassociate_ctty
        filter: >-
          args.on_exit != 0, task.signal.group_exit_code & 0x7f >= 4,
          task.signal.group_exit_code & 0x7f <= 8 || task.signal.group_exit_code & 0x7f == 11
          || task.signal.group_exit_code & 0x7f == 31
    labels:
      signal: signal(task.signal.group_exit_code & 0x7f)
      comm: task.group_leader.comm
      unit: unit
    events:
      signal: signal(task.signal.group_exit_code & 0x7f)
      pid: pid
      comm: task.group_leader.comm
      unit: unit
