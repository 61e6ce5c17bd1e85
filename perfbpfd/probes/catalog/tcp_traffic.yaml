probes:
  tcp_traffic:
    help: Data that TCP connections have sent and received, and how many are open, by unit and peer
    hot: true
    # The hooks and the values are those of tcp_connections.
    any:
      - function: [tcp_event_new_data_sent, tcp_finish_connect]
        filter: >-
          (args.skb.len if function == tcp_event_new_data_sent else args.sk.as(tcp_sock).bytes_sent) != 0
    labels:
      side: side(args.sk)
      port: {value: service_port(args.sk), map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
      peer: peer(args.sk)
      peer_unit: peer_unit(args.sk)
    metrics:
      sent:
        help: Data that TCP connections have sent, without what was sent again, by unit and peer
        sum:
          value: >-
            args.skb.len if function == tcp_event_new_data_sent
            else args.sk.as(tcp_sock).bytes_sent - args.sk.as(tcp_sock).bytes_retrans
          unit: bytes
    max_series: 4096
    expire: 10m

  tcp_traffic_received:
    help: Data that TCP connections have received in order, by unit and peer
    hot: true
    any:
      - function: [tcp_rcv_established, tcp_rcv_state_process, tcp_try_fastopen]
        filter: >-
          function != tcp_try_fastopen || retval != 0,
          function == tcp_try_fastopen
          || exit(args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1))
          > args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1)
    labels:
      side: side(exit(args.sk))
      port:
        value: service_port(exit(args.sk))
        map: {32768..65535: ephemeral}
      unit: unit(exit(args.sk))
      peer: peer(retval.as(sock) if function == tcp_try_fastopen else args.sk)
      peer_unit: peer_unit(retval.as(sock) if function == tcp_try_fastopen else args.sk)
    sum:
      value: >-
        retval.as(tcp_sock).bytes_received if function == tcp_try_fastopen
        else exit(args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1))
        - (args.sk.as(tcp_sock).bytes_received - (args.sk.__sk_common.skc_flags >> SOCK_DONE & 1))
      unit: bytes
    max_series: 4096
    expire: 10m

  tcp_traffic_connections:
    help: TCP connections that are open, by unit and peer
    connection: tcp
    labels:
      side: side(args.sk)
      port: {value: service_port(args.sk), map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
      peer: peer(args.sk)
    outstanding:
      key: [args.sk]
      until:
        rawtracepoint: inet_sock_set_state
        when: >-
          args.newstate == TCP_CLOSE, args.oldstate != TCP_CLOSE, args.oldstate != TCP_LISTEN,
          args.oldstate != TCP_SYN_SENT, args.oldstate != TCP_SYN_RECV, args.sk.sk_protocol == IPPROTO_TCP
    max_series: 4096
    expire: 10m
