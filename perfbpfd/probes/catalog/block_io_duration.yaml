probes:
  block_io_duration:
    help: Time from when an I/O is made for a block device until it completes, by device and operation
    any:
      # A device such as md, zram or most of device-mapper has no requests, and takes bios. NVMe's multipath devices
      # do not say when each of theirs completes, and only pass them on to the paths.
      - rawtracepoint: [block_rq_issue, block_bio_queue]
        filter: >-
          function == block_rq_issue || args.bio.bi_bdev.bd_disk.fops.submit_bio != 0,
          function == block_rq_issue || args.bio.bi_bdev.bd_disk.disk_name !~ "nvme*"
    labels:
      device: (args.rq.q.disk if function == block_rq_issue else args.bio.bi_bdev.bd_disk).disk_name
      operation:
        # A bio that flushes is a write with no data.
        value: >-
          args.rq.cmd_flags & 0xff if function == block_rq_issue
          else args.bio.bi_opf & 0xff if args.bio.bi_iter.bi_size != 0
          else REQ_OP_FLUSH if args.bio.bi_opf & 0xff == REQ_OP_WRITE else args.bio.bi_opf & 0xff
        map: {REQ_OP_READ: read, REQ_OP_WRITE: write, REQ_OP_FLUSH: flush, REQ_OP_DISCARD: discard}
        default: other
    latency:
      # Not the sector: a flush completes at another than it was issued at.
      key: [args.rq.as(u64) if function == block_rq_issue else args.bio.as(u64)]
      # A request knows when it was made, as /proc/diskstats has it, unless the device keeps no statistics.
      value: >-
        exit(time) - (
          time if function != block_rq_issue else args.rq.start_time_ns if args.rq.start_time_ns != 0 else time
        )
      until:
        rawtracepoint: [block_rq_complete, block_rq_requeue, block_bio_complete]
        key: [args.bio.as(u64) if function == block_bio_complete else args.rq.as(u64)]
        # A request may complete in parts. One that the driver hands back is issued again.
        when: function != block_rq_complete || args.nr_bytes >= args.rq.__data_len
        filter: function != block_rq_requeue
      timeout: 24h
      buckets: [25us, 100us, 250us, 500us, 1ms, 2.5ms, 5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
      max_pending: 16384
