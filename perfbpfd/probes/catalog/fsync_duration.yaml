probes:
  fsync_duration:
    help: Time spent in fsync and fdatasync, by call and unit
    syscall: [fsync, fdatasync]
    labels:
      syscall: function
      unit: unit
    latency:
      buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s]
    expire: 1h
