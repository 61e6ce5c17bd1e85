probes:
  tcp_retransmits:
    help: TCP segments sent again, by the unit that owns the socket
    any:
      # Where the tracepoint has `err`, it also fires for attempts that sent nothing.
      - {rawtracepoint: tcp_retransmit_skb, filter: args.err == 0}
      - {rawtracepoint: tcp_retransmit_skb}
    labels:
      unit: unit(args.sk)
