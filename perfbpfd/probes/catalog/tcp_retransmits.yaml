probes:
  tcp_retransmits:
    help: TCP segments sent again, by the unit that owns the socket
    # The kernel's RetransSegs grows in these two. A buffer may hold many segments, and a SYN-ACK is one.
    any:
      - function: [__tcp_retransmit_skb, tcp_rtx_synack]
        filter: >-
          function != tcp_rtx_synack || retval == 0,
          function == tcp_rtx_synack || exit(args.sk.as(tcp_sock).total_retrans) != args.sk.as(tcp_sock).total_retrans
    labels:
      unit: unit(args.sk)
    sum: >-
      1 if function == tcp_rtx_synack
      else (exit(args.sk.as(tcp_sock).total_retrans) - args.sk.as(tcp_sock).total_retrans).as(u32)
