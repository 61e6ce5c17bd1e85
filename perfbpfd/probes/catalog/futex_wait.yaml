probes:
  futex_wait:
    help: Time that threads wait on a futex, which is behind most locks and condition variables, by result and unit
    hot: true
    syscall: futex
    # FUTEX_WAIT, LOCK_PI, WAIT_BITSET, WAIT_REQUEUE_PI and LOCK_PI2. With EAGAIN, the thread did not have to wait.
    filter: >-
      args.op & 0x7f == 0 || args.op & 0x7f == 6 || args.op & 0x7f == 9 || args.op & 0x7f == 11
      || args.op & 0x7f == 13, errno(retval) != EAGAIN
    labels:
      result: {value: errno(retval), map: {OK: woken, ETIMEDOUT: timeout}, default: interrupted}
      unit: unit
    latency:
      buckets: [10us, 100us, 1ms, 10ms, 100ms, 1s, 10s, 1m]
      # The idle threads of a pool wait for as long as there is no work.
      timeout: 2400h
      max_pending: 65536
    expire: 1h
