probes:
  off_cpu:
    help: Time from when a program's thread blocks until it runs again, if that is 1 ms or more, by unit and with its stacks
    hot: true
    rawtracepoint: sched_switch
    # State 0 is TASK_RUNNING. A task without memory is exiting, or is the kernel's and sleeps for want of work.
    filter: args.preempt == 0, args.prev.__state != 0, args.prev.mm != 0, latency >= 1ms
    labels: [unit]
    latency:
      # Both run in the thread that has just been switched to.
      until:
        any: [{rawtracepoint: sched_exit_tp}, {kprobe: finish_task_switch}]
      buckets: [10ms, 100ms, 1s, 10s, 1m]
      timeout: 2400h
      max_pending: 65536
    profile: [user, kernel]
    expire: 1h
