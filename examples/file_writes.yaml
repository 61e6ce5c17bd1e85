probes:
  file_writes:
    program:
      file: file_writes.bpf.o
      constants: {min_size: 100}
      metrics:
        sizes:
          type: histogram
          value: writes
          sum: bytes
          buckets: floor_log2
          slots: 20
          unit: bytes
          help: The sizes of writes of 100 bytes or more
        dropped: {help: Writes that found the map of sizes full}
