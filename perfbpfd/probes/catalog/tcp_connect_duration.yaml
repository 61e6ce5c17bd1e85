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
            value: >-
              -1 if args.newstate != TCP_CLOSE else -2 if args.sk.as(tcp_sock).segs_out == 0
              else errno(args.sk.sk_err)
            # With no error, the program gave up first. With no segment sent, there was no free port or no route.
            map: {-1: connected, OK: abandoned, ECONNREFUSED: refused, ETIMEDOUT: timeout}
            default: failed
      timeout: 24h
      buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s, 60s]
    expire: 1h
