probes:
  syscall_errors:
    help: System calls that failed, by call, error and unit
    hot: true
    # From -512 down are the codes that ask for a restart. A return from a signal handler has no number, and any result.
    # A thread with SIGKILL pending, as each has when its process ends, never sees the error.
    any:
      # Such a call fails with EINTR if the signal has a handler, unless the code is ERESTARTNOINTR, or it is
      # ERESTARTSYS and the handler has SA_RESTART.
      - rawtracepoint: [sys_exit, signal_deliver]
        other_kernels: [orig_ax]
        filter: >-
          function != sys_exit || args.ret < 0,
          function != sys_exit || args.ret > -512,
          registers.orig_ax.as(s32) >= 0,
          task.pending.signal.sig[0] & 0x100 == 0,
          function == sys_exit || args.ka.sa.sa_handler.as(u64) > 1,
          function == sys_exit || registers.ax.as(s32) == -512 || registers.ax.as(s32) == -514
          || registers.ax.as(s32) == -516,
          function == sys_exit || registers.ax.as(s32) != -512 || args.ka.sa.sa_flags & 0x10000000 == 0
        labels:
          syscall: syscall(registers.orig_ax.as(s32))
          error: errno(args.ret if function == sys_exit else -4)
          unit: unit
      - rawtracepoint: sys_exit
        filter: args.ret < 0, args.ret > -512, args.regs.syscallno >= 0, task.pending.signal.sig[0] & 0x100 == 0
        labels:
          syscall: syscall(args.regs.syscallno)
          error: errno(args.ret)
          unit: unit
    max_series: 4096
    expire: 1h
