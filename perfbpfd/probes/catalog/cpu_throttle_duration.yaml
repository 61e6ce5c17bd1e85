probes:
  cpu_throttle_duration:
    help: Time for which a cgroup that has used up its CPU quota is kept off a CPU, by that cgroup
    any:
      # The function returns false, and throttles nothing, if quota has come in the meantime.
      - {fexit: throttle_cfs_rq, filter: retval != 0}
      # A kprobe cannot tell. Such a start finds no end, and the next one replaces it.
      - {kprobe: throttle_cfs_rq}
    labels:
      cgroup: cgroup(args.cfs_rq.tg)
      unit: unit(args.cfs_rq.tg)
    latency:
      key: [args.cfs_rq]
      # The kernel's own clock starts only when a task has to wait, which may be later or never.
      value: latency + args.cfs_rq.rq.clock - exit(args.cfs_rq.throttled_clock)
      until:
        # In Linux 7 the queue may stay throttled if one of its tasks is running. The first field is newer.
        any:
          - {fentry: unthrottle_cfs_rq, when: args.cfs_rq.h_curr == 0, other_kernels: [h_curr]}
          - {fentry: unthrottle_cfs_rq, when: args.cfs_rq.curr == 0}
          - {kprobe: unthrottle_cfs_rq, when: args.cfs_rq.curr == 0}
        filter: args.cfs_rq.throttled_clock != 0
      buckets: [1ms, 5ms, 10ms, 25ms, 50ms, 75ms, 100ms, 250ms, 1s]
    expire: 1h
