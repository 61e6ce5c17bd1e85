probes:
  postgres_queries:
    help: PostgreSQL queries, from their first byte to the response's last, by side, port, unit, command and SQLSTATE
    hot: true
    request: postgres
    labels:
      side: args.side
      port: {value: args.port, map: {0: none}}
      unit: unit
      command: args.command
      sqlstate: args.sqlstate
    latency:
      buckets: [100us, 250us, 500us, 1ms, 2.5ms, 5ms, 10ms, 25ms, 50ms, 100ms, 250ms, 1s, 2.5s, 10s, 1m]
    expire: 1h
