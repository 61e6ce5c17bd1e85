probes:
  redis_commands:
    help: Redis commands, from their first byte to the reply's last, by side, port, unit, command and result
    hot: true
    request: redis
    labels:
      side: args.side
      port: {value: args.port, map: {0: none}}
      unit: unit
      command: args.command
      result: args.result
    latency:
      buckets: [25us, 50us, 100us, 250us, 500us, 1ms, 2.5ms, 5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s]
    expire: 1h
