probes:
  tcp_listen_overflows:
    help: SYNs and final ACKs dropped because a listener's queue was full, by port and by the unit that listens
    any:
      - function: [tcp_conn_request, tcp_v4_syn_recv_sock, tcp_v6_syn_recv_sock]
        # The last of these hands a packet of IPv4 on to the second.
        filter: function != tcp_v6_syn_recv_sock || ntohs(args.skb.protocol) == 0x86dd
      - function: [tcp_conn_request, tcp_v4_syn_recv_sock]
    filter: args.sk.sk_ack_backlog > args.sk.sk_max_ack_backlog
    labels:
      port: {value: local_port(args.sk), map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
