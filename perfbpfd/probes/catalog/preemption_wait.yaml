probes:
  preemption_wait:
    help: Time from a task losing its CPU while it can still run until it runs again, by the unit of that task
    hot: true
    rawtracepoint: sched_switch
    # State 0 is TASK_RUNNING. The idle task waits for nothing.
    filter: args.prev.__state == 0, args.prev.pid != 0
    labels:
      unit: unit(args.prev)
    latency:
      key: [args.prev]
      until: {rawtracepoint: sched_switch, key: [args.next]}
      buckets: [10us, 25us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 1s]
    expire: 1h
