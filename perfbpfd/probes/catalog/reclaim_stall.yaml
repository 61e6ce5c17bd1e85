probes:
  reclaim_stall:
    help: Time that tasks spend reclaiming memory themselves, by what ran short and by the unit that waits
    tracepoint: [vmscan:mm_vmscan_direct_reclaim_begin, vmscan:mm_vmscan_memcg_reclaim_begin]
    labels:
      shortage:
        value: function
        map:
          vmscan:mm_vmscan_direct_reclaim_begin: host
          vmscan:mm_vmscan_memcg_reclaim_begin: cgroup
      unit: unit
    latency:
      until:
        tracepoint: [vmscan:mm_vmscan_direct_reclaim_end, vmscan:mm_vmscan_memcg_reclaim_end]
      buckets: [100us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
    expire: 1h
