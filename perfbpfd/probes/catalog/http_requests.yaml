probes:
  http_requests:
    help: HTTP/1 requests, from their first byte to the response's last, by side, port, unit, method and status
    hot: true
    request: http
    labels:
      side: args.side
      port: {value: args.port, map: {0: none}}
      unit: unit
      method:
        value: args.method
        map:
          {GET: GET, POST: POST, PUT: PUT, HEAD: HEAD, DELETE: DELETE, PATCH: PATCH, OPTIONS: OPTIONS, CONNECT: CONNECT, TRACE: TRACE}
        default: other
      status: args.status
    latency:
      buckets: [250us, 1ms, 2.5ms, 5ms, 10ms, 25ms, 50ms, 100ms, 250ms, 500ms, 1s, 2.5s, 5s, 10s, 1m]
    expire: 1h
