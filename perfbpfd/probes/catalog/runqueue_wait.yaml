probes:
  runqueue_wait:
    help: Time from waking a task until it runs, by the unit of that task
    hot: true
    any:
      # A task that was preempted on its way to sleep is not queued anew. Its wait is that of preemption_wait.
      - rawtracepoint: [sched_wakeup, sched_wakeup_new]
        filter: args.p.sched_info.last_queued != 0
        other_kernels: [last_queued]
      - rawtracepoint: [sched_wakeup, sched_wakeup_new]
    # A task that is woken before it has left its CPU waits for nothing, and no switch follows.
    filter: args.p.on_cpu == 0
    labels:
      unit: unit(args.p)
    latency:
      key: [args.p]
      until: {rawtracepoint: sched_switch, key: [args.next]}
      timeout: 24h
      buckets: [10us, 25us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 1s]
    expire: 1h
