probes:
  tcp_retransmits:
    help: TCP segments sent again, by the unit that owns the socket
    any:
      # Where the tracepoint has `err`, it also fires for attempts that sent nothing.
      - rawtracepoint: [tcp_retransmit_skb, tcp_retransmit_synack]
        filter: args.err == 0 || function == tcp_retransmit_synack
      - rawtracepoint: [tcp_retransmit_skb, tcp_retransmit_synack]
    labels:
      unit: unit(args.sk)
    # A buffer may hold many segments.
    sum: args.skb.cb.as(tcp_skb_cb).tcp_gso_segs if function == tcp_retransmit_skb else 1
