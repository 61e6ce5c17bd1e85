probes:
  syscall_errors:
    help: System calls that failed, by call, error and unit
    hot: true
    tracepoint: raw_syscalls:sys_exit
    # From -512 down are the codes that ask for a restart. A return from a signal handler has id -1, and any result.
    filter: args.ret < 0, args.ret > -512, args.id >= 0
    labels:
      syscall: syscall(args.id)
      error: errno(args.ret)
      unit: unit
    max_series: 4096
    expire: 1h
