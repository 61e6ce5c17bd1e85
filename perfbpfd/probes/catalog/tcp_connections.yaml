probes:
  tcp_connections:
    rawtracepoint: inet_sock_set_state
    filter: args.newstate == TCP_ESTABLISHED, args.sk.sk_protocol == IPPROTO_TCP
    labels:
      side: '"client" if args.oldstate == TCP_SYN_SENT else "server"'
      # The port of the service: the one that was dialled.
      port:
        value: peer_port(args.sk) if args.oldstate == TCP_SYN_SENT else local_port(args.sk)
        map: {32768..65535: ephemeral}
      unit: unit(args.sk)
    metrics:
      life:
        help: How long TCP connections were open, by side, service port and unit
        latency:
          key: [args.sk]
          until:
            rawtracepoint: inet_sock_set_state
            # Only a socket that was established, so that no other can take a start which was left at its address.
            when: >-
              args.newstate == TCP_CLOSE, args.oldstate != TCP_CLOSE, args.oldstate != TCP_LISTEN,
              args.oldstate != TCP_SYN_SENT, args.oldstate != TCP_SYN_RECV
          # Connections last so long that nearly all would meet a skip of some other's.
          after_skip: record
          timeout: 2400h
          max_pending: 65536
          buckets: [1ms, 10ms, 100ms, 1s, 10s, 1m, 10m, 1h, 24h]
      round_trip:
        help: The smoothed round-trip time of TCP connections when they closed
        histogram:
          value: exit(args.sk.as(tcp_sock).srtt_us) >> 3
          unit: us
          buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s]
      sent:
        help: Data that TCP connections had sent when they closed, without what was sent again
        sum: {value: exit(args.sk.as(tcp_sock).bytes_sent - args.sk.as(tcp_sock).bytes_retrans), unit: bytes}
      received:
        help: Data that TCP connections had received when they closed
        sum:
          # The kernel counts the peer's FIN as a byte, and sets SOCK_DONE when it comes.
          value: exit(args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1))
          unit: bytes
    expire: 1h
