probes:
  tcp_connections:
    help: The lives, round trips and data of TCP connections, by side, service port and unit
    hot: true
    any:
      - rawtracepoint: inet_sock_set_state
        filter: args.newstate == TCP_ESTABLISHED, args.sk.sk_protocol == IPPROTO_TCP
    labels:
      side: side(args.sk)
      port: {value: service_port(args.sk), map: {32768..65535: ephemeral}}
      unit: unit(exit(args.sk))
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
              args.oldstate != TCP_SYN_SENT, args.oldstate != TCP_SYN_RECV, args.sk.sk_protocol == IPPROTO_TCP
          # Connections last so long that nearly all would meet a skip of some other's.
          after_skip: record
          timeout: 2400h
          max_pending: 65536
          buckets: [1ms, 10ms, 100ms, 1s, 10s, 1m, 10m, 1h, 24h]
    expire: 1h

  tcp_connections_round_trip:
    help: The smoothed round-trip time of TCP connections when they closed, by side, service port and unit
    any:
      - rawtracepoint: inet_sock_set_state
        filter: >-
          args.newstate == TCP_CLOSE, args.oldstate != TCP_CLOSE, args.oldstate != TCP_LISTEN,
          args.oldstate != TCP_SYN_SENT, args.oldstate != TCP_SYN_RECV, args.sk.sk_protocol == IPPROTO_TCP
    labels:
      side: side(args.sk)
      port: {value: service_port(args.sk), map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
    histogram:
      value: args.sk.as(tcp_sock).srtt_us >> 3
      unit: us
      buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s]
    expire: 1h

  tcp_connections_sent:
    help: Data that TCP connections have sent, without what was sent again, by side, service port and unit
    hot: true
    # The second is for what Fast Open has sent with the SYN.
    any:
      - function: [tcp_event_new_data_sent, tcp_finish_connect]
        filter: >-
          (args.skb.len if function == tcp_event_new_data_sent else args.sk.as(tcp_sock).bytes_sent) != 0
    labels:
      side: side(args.sk)
      port: {value: service_port(args.sk), map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
    sum:
      value: >-
        args.skb.len if function == tcp_event_new_data_sent
        else args.sk.as(tcp_sock).bytes_sent - args.sk.as(tcp_sock).bytes_retrans
      unit: bytes
    expire: 1h

  tcp_connections_received:
    help: Data that TCP connections have received in order, by side, service port and unit
    hot: true
    # The kernel's own count grows in these. The last returns a new socket, with what Fast Open has sent with the SYN.
    any:
      - function: [tcp_rcv_established, tcp_rcv_state_process, tcp_try_fastopen]
        filter: >-
          function != tcp_try_fastopen || retval != 0,
          function == tcp_try_fastopen
          || exit(args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1))
          > args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1)
    labels:
      side: side(exit(args.sk))
      port: {value: service_port(exit(args.sk)), map: {32768..65535: ephemeral}}
      unit: unit(exit(args.sk))
    sum:
      # The kernel counts the peer's FIN as a byte, and sets SOCK_DONE when it comes.
      value: >-
        retval.as(tcp_sock).bytes_received if function == tcp_try_fastopen
        else exit(args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1))
        - (args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1))
      unit: bytes
    expire: 1h
