probes:
  cpu_throttle_duration:
    help: Time for which a cgroup that has used up its CPU quota is kept off a CPU, by that cgroup
    # The function returns false, and throttles nothing, if quota has come in the meantime.
    fexit: throttle_cfs_rq
    filter: retval != 0
    labels:
      cgroup: cgroup(args.cfs_rq.tg)
      unit: unit(args.cfs_rq.tg)
    latency:
      key: [args.cfs_rq]
      until: {fentry: unthrottle_cfs_rq}
      buckets: [1ms, 5ms, 10ms, 25ms, 50ms, 75ms, 100ms, 250ms, 1s]
    expire: 1h
