probes:
  disk_traffic:
    help: Data read from and written to block devices, by device, operation and the unit that caused it
    any:
      # A bio that must not wait for a request is turned away, and queued again. So it counts when it has got a
      # request or joined one, unless its device has none.
      - rawtracepoint: [block_getrq, block_bio_backmerge, block_bio_frontmerge, block_bio_queue]
        filter: >-
          function != block_bio_queue || args.bio.bi_bdev.bd_disk.fops.submit_bio != 0,
          args.bio.bi_opf & 0xff <= REQ_OP_WRITE || args.bio.bi_opf & 0xff == REQ_OP_ZONE_APPEND
          || args.bio.bi_opf & 0xff == REQ_OP_WRITE_ZEROES,
          args.bio.bi_iter.bi_size != 0
    labels:
      device: args.bio.bi_bdev.bd_disk.disk_name
      operation: {value: args.bio.bi_opf & 1, map: {0: read, 1: write}}
      # A file's pages under writeback belong to the cgroup that is charged for them, whoever writes them out.
      # Otherwise a thread of the kernel's (PF_KTHREAD) works for the cgroup that the bio names, and any other task for
      # itself. That holds whether or not the io controller is on. The mask has the operation and REQ_META.
      unit: >-
        unit(page(args.bio)) if (
          page(args.bio).as(u64 *)[0] >> PG_writeback & 1 if args.bio.bi_opf & 0x10ff == REQ_OP_WRITE else 0
        ) == 1
        else unit(args.bio) if task.flags & 0x200000 else unit
    sum: {value: args.bio.bi_iter.bi_size, unit: bytes}
    max_series: 2048
    expire: 1h
