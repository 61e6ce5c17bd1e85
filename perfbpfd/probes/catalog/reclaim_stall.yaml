probes:
  reclaim_stall:
    help: Time that tasks spend reclaiming memory themselves, by what ran short and by the unit that waits
    rawtracepoint: [mm_vmscan_direct_reclaim_begin, mm_vmscan_node_reclaim_begin, mm_vmscan_memcg_reclaim_begin]
    labels:
      shortage: {value: function, map: {mm_vmscan_memcg_reclaim_begin: cgroup}, default: host}
      unit: unit
    latency:
      until:
        rawtracepoint: [mm_vmscan_direct_reclaim_end, mm_vmscan_node_reclaim_end, mm_vmscan_memcg_reclaim_end]
      timeout: 24h
      max_pending: 4096
      buckets: [100us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
    expire: 1h
