probes:
  slow_syscalls:
    help: System calls that took more than 10 ms, by call and unit, with their callers
    hot: true
    rawtracepoint: sys_enter
    # These two never return.
    filter: syscall(args.id) != exit, syscall(args.id) != exit_group, latency > 10ms
    labels:
      syscall: syscall(args.id)
      unit: unit
    latency:
      until: {rawtracepoint: sys_exit}
      buckets: [25ms, 100ms, 1s, 10s, 1m]
      exemplar: [pid, comm]
      timeout: 2400h
      max_pending: 65536
    profile: [user]
    expire: 1h
