probes:
  preemption_wait:
    help: Time from a task losing its CPU while it can still run until it runs again, by the unit of that task
    hot: true
    rawtracepoint: sched_switch
    # State 0 is TASK_RUNNING. A task that is preempted on its way to sleep has another, and must still run to get
    # there. The idle task waits for nothing.
    filter: args.preempt != 0 || args.prev.__state == 0, args.prev.pid != 0
    labels:
      unit: unit(args.prev)
    metrics:
      "":
        latency:
          key: [args.prev]
          until: {rawtracepoint: sched_switch, key: [args.next]}
          timeout: 24h
          buckets: [10us, 25us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 1s]
      taken:
        help: The same time, by the unit that waited and by the unit that took the CPU from it
        sum: {value: latency, unit: ns}
        labels:
          # Whoever runs next is not to blame for a quota that is used up.
          by_unit: unit(args.next) if throttled(args.prev) == 0 else unit(args.prev)
    max_series: 4096
    expire: 1h
