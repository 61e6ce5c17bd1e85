probes:
  tcp_retransmits:
    help: TCP segments sent again, by the unit that owns the socket
    rawtracepoint: tcp_retransmit_skb
    labels:
      unit: unit(args.sk)
