probes:
  dns_queries:
    help: DNS queries over UDP and TCP, from the query to its reply, by side, port, unit, type and response code
    hot: true
    request: dns
    labels:
      side: args.side
      port: {value: args.port, map: {0: none}}
      unit: unit
      type: {value: args.type, map: {66..250: other, 258..65535: other}}
      rcode: args.rcode
    latency:
      buckets: [100us, 250us, 1ms, 2.5ms, 5ms, 10ms, 25ms, 50ms, 100ms, 250ms, 500ms, 1s, 2.5s, 5s, 10s]
    expire: 1h
