probes:
  futex_wait:
    help: Time that threads wait on a futex, whether for a lock or for work, by result and unit
    hot: true
    # Every system call that waits on a futex ends in one of these. With EAGAIN, the thread did not have to wait.
    any:
      - function: [__futex_wait, futex_wait_multiple, futex_wait_requeue_pi, futex_lock_pi]
        filter: errno(retval) != EAGAIN, function != futex_lock_pi || args.trylock == 0
      - function: [futex_wait, futex_wait_multiple, futex_wait_requeue_pi, futex_lock_pi]
        filter: errno(retval) != EAGAIN, function != futex_lock_pi || args.trylock == 0
      # Before Linux 5.16 there is only this call. Its operations are WAIT, LOCK_PI, WAIT_BITSET, WAIT_REQUEUE_PI
      # and LOCK_PI2.
      - syscall: futex
        filter: >-
          args.op & 0x7f == 0 || args.op & 0x7f == 6 || args.op & 0x7f == 9 || args.op & 0x7f == 11
          || args.op & 0x7f == 13, errno(retval) != EAGAIN
    labels:
      result: {value: errno(retval), map: {OK: woken, ETIMEDOUT: timeout}, default: interrupted}
      unit: unit
    latency:
      buckets: [10us, 100us, 1ms, 10ms, 100ms, 1s, 10s, 1m]
      max_pending: 65536
    expire: 1h
