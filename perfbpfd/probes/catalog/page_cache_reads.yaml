probes:
  page_cache_reads:
    hot: true
    any:
      - fentry: filemap_read
      - kprobe: filemap_read
    filter: retval > 0
    labels:
      # The task's count of bytes fetched from storage is the one that /proc/PID/io shows.
      result: '"miss" if exit(task.ioac.read_bytes) != task.ioac.read_bytes else "hit"'
      unit: unit
    metrics:
      calls:
        help: Reads through the page cache, by whether they asked storage for anything, and by unit
      returned:
        help: Data that reads through the page cache returned
        sum: {value: retval, unit: bytes}
      fetched:
        help: Data that reads through the page cache fetched from storage, with read-ahead
        sum: {value: exit(task.ioac.read_bytes) - task.ioac.read_bytes, unit: bytes}
