probes:
  xfs_duration:
    help: Time that calls to read, write, open and sync spend in XFS, by operation and unit
    hot: true
    # A call that must not wait, and would have to, is made again.
    any:
      - function: [xfs_file_read_iter, xfs_file_write_iter, xfs_file_open, xfs_file_fsync, xfs_file_splice_read]
        filter: errno(retval) != EAGAIN
      # Before Linux 6.5, splice reads through the first.
      - function: [xfs_file_read_iter, xfs_file_write_iter, xfs_file_open, xfs_file_fsync]
        filter: errno(retval) != EAGAIN
    labels:
      operation:
        # An asynchronous call returns once its I/O has been submitted, so its time is not that of a read or a write.
        value: 0 if errno(retval) == EIOCBQUEUED else function
        map: {0: submit, xfs_file_write_iter: write, xfs_file_open: open, xfs_file_fsync: sync}
        default: read
      unit: unit
    latency:
      buckets: [10us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
    expire: 1h
