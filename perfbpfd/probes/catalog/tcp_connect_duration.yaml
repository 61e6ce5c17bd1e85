probes:
  tcp_connect_duration:
    help: Time from the first SYN until a connection is made or fails, by the peer's port, result and unit
    rawtracepoint: inet_sock_set_state
    filter: args.newstate == TCP_SYN_SENT, args.sk.sk_protocol == IPPROTO_TCP
    labels:
      port: {value: peer_port(args.sk), map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
    latency:
      key: [args.sk]
      until:
        rawtracepoint: inet_sock_set_state
        when: args.oldstate == TCP_SYN_SENT, args.newstate != TCP_SYN_SENT
        labels:
          result:
            value: errno(args.sk.sk_err) if args.newstate == TCP_CLOSE else -1
            # With no error, the program gave up first.
            map: {-1: connected, OK: abandoned, ECONNREFUSED: refused, ETIMEDOUT: timeout}
            default: failed
      buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s, 60s]
    expire: 1h
