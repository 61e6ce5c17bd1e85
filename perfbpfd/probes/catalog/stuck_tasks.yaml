probes:
  stuck_tasks:
    help: Waits of 1 s or more that no ordinary signal can end, by unit and program; those under way are its pending calls
    hot: true
    rawtracepoint: sched_switch
    # Bit 2 of the state is TASK_UNINTERRUPTIBLE. With 0x400 too, it is a thread of the kernel that waits for work.
    filter: args.preempt == 0, args.prev.__state & 0x402 == 2, latency >= 1s
    labels: [unit, comm]
    latency:
      key: [tid]
      until: {rawtracepoint: sched_switch, key: [args.next.pid]}
      buckets: [10s, 30s, 2m, 10m]
      timeout: 2400h
    expire: 1h
