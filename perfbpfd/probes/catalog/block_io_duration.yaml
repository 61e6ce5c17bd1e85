probes:
  block_io_duration:
    help: Time from handing a block request to its driver until it completes, by device and operation
    rawtracepoint: block_rq_issue
    labels:
      device: args.rq.q.disk.disk_name
      operation:
        value: args.rq.cmd_flags & 0xff
        map: {REQ_OP_READ: read, REQ_OP_WRITE: write, REQ_OP_FLUSH: flush, REQ_OP_DISCARD: discard}
        default: other
    latency:
      # Not the sector: a flush completes at another than it was issued at.
      key: [args.rq]
      until:
        # A request that the driver hands back is issued again, and timed from then.
        rawtracepoint: [block_rq_complete, block_rq_requeue]
        filter: function == block_rq_complete
      buckets: [25us, 100us, 250us, 500us, 1ms, 2.5ms, 5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
      max_pending: 32768
