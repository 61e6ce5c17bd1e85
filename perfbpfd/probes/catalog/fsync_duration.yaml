probes:
  fsync_duration:
    help: Time spent in fsync and fdatasync, as system calls or through io_uring, by call and unit
    # The calls' entry points cost other system calls nothing. io_uring's request has a flag for fdatasync.
    any:
      - function: [__x64_sys_fsync, __x64_sys_fdatasync, __ia32_sys_fsync, __ia32_sys_fdatasync, io_fsync]
        filter: function != io_fsync || errno(retval) != EAGAIN
        labels:
          syscall:
            value: >-
              args.req.cmd.as(io_sync).flags & 1 if function == io_fsync
              else 1 if function == __x64_sys_fdatasync else 1 if function == __ia32_sys_fdatasync else 0
            map: {0: fsync, 1: fdatasync}
      - function: [__x64_sys_fsync, __x64_sys_fdatasync, io_fsync]
        filter: function != io_fsync || errno(retval) != EAGAIN
        labels:
          syscall:
            value: >-
              args.req.cmd.as(io_sync).flags & 1 if function == io_fsync
              else 1 if function == __x64_sys_fdatasync else 0
            map: {0: fsync, 1: fdatasync}
      - function: [__arm64_sys_fsync, __arm64_sys_fdatasync, io_fsync]
        filter: function != io_fsync || errno(retval) != EAGAIN
        labels:
          syscall:
            value: >-
              args.req.cmd.as(io_sync).flags & 1 if function == io_fsync
              else 1 if function == __arm64_sys_fdatasync else 0
            map: {0: fsync, 1: fdatasync}
      - syscall: [fsync, fdatasync]
    labels:
      syscall: function
      unit: unit
    latency:
      buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s]
    expire: 1h
