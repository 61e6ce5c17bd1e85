probes:
  writes:
    program:
      file: write_sizes.c
      attach:
        on_write: {kprobe: vfs_write}
      metrics:
        written: {unit: bytes, help: Bytes that processes asked to write}
        sizes: {type: histogram, unit: bytes, slots: 20, help: The sizes of writes}
        largest: {type: gauge, unit: bytes, labels: [], help: The largest write so far}
