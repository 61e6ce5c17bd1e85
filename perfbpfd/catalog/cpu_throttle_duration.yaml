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
      until:
        # As in the kernel's own sum, a time in which no task was waiting does not count.
        any:
          # In Linux 7 the function may return with the queue still throttled. The key then matches no start.
          - fexit: unthrottle_cfs_rq
            key: [args.cfs_rq + args.cfs_rq.throttled]
            filter: args.cfs_rq.h_nr_queued != 0 || args.cfs_rq.throttle_count != 0
          - {fentry: unthrottle_cfs_rq, filter: args.cfs_rq.throttled_clock != 0}
          - {kprobe: unthrottle_cfs_rq, filter: args.cfs_rq.throttled_clock != 0}
      buckets: [1ms, 5ms, 10ms, 25ms, 50ms, 75ms, 100ms, 250ms, 1s]
    expire: 1h
