# The metrics that three bundled probes had in 0.1.0. Only their names, kinds, units and buckets matter.
probes:
  tcp_retransmits:
    rawtracepoint: tcp_retransmit_skb

  preemption_wait:
    rawtracepoint: sched_switch
    latency:
      until: {rawtracepoint: sched_switch}
      buckets: [10us, 25us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 1s]

  tcp_connections:
    rawtracepoint: inet_sock_set_state
    metrics:
      life:
        latency:
          until: {rawtracepoint: inet_sock_set_state}
          buckets: [1ms, 10ms, 100ms, 1s, 10s, 1m, 10m, 1h, 24h]
      round_trip:
        histogram: {value: arg0, unit: us, buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s]}
      sent:
        sum: {value: arg0, unit: bytes}
      received:
        sum: {value: arg0, unit: bytes}
