probes:
  xfs_duration:
    help: Time that reads, writes, opens and syncs spend in XFS, by operation and unit
    hot: true
    any:
      - fentry: [xfs_file_read_iter, xfs_file_write_iter, xfs_file_open, xfs_file_fsync]
      # Only without fentry: these calls sleep, and a kretprobe misses returns once many are under way.
      - kprobe: [xfs_file_read_iter, xfs_file_write_iter, xfs_file_open, xfs_file_fsync]
    labels:
      operation:
        value: function
        map: {xfs_file_read_iter: read, xfs_file_write_iter: write, xfs_file_open: open, xfs_file_fsync: sync}
      unit: unit
    latency:
      buckets: [10us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
    expire: 1h
