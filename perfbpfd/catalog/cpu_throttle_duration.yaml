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
        any:
          # In Linux 7 the function may return with the queue still throttled. The key then matches no start.
          - {fexit: unthrottle_cfs_rq, key: [args.cfs_rq + args.cfs_rq.throttled]}
          - {kprobe: unthrottle_cfs_rq}
      buckets: [1ms, 5ms, 10ms, 25ms, 50ms, 75ms, 100ms, 250ms, 1s]
    expire: 1h
