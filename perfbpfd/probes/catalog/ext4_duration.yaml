probes:
  ext4_duration:
    help: Time that reads, writes, opens and syncs spend in ext4, by operation and unit
    hot: true
    any:
      - fentry: [ext4_file_read_iter, ext4_file_write_iter, ext4_file_open, ext4_sync_file]
      # Only without fentry: these calls sleep, and a kretprobe misses returns once many are under way.
      - kprobe: [ext4_file_read_iter, ext4_file_write_iter, ext4_file_open, ext4_sync_file]
    labels:
      operation:
        value: function
        map: {ext4_file_read_iter: read, ext4_file_write_iter: write, ext4_file_open: open, ext4_sync_file: sync}
      unit: unit
    latency:
      buckets: [10us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
    expire: 1h
