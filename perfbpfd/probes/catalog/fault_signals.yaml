probes:
  fault_signals:
    help: Signals that mean a crash, by the process that gets them
    rawtracepoint: signal_generate
    # SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
    filter: args.sig == 4 || args.sig == 6 || args.sig == 7 || args.sig == 8 || args.sig == 11
    labels:
      signal: signal(args.sig)
      comm: args.task.group_leader.comm
      unit: unit(args.task)
    events:
      signal: signal(args.sig)
      pid: args.task.tgid
      comm: args.task.group_leader.comm
      unit: unit(args.task)
