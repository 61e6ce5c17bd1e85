probes:
  tcp_resets_received:
    help: TCP connections and attempts that a reset from the peer ended, by their state and by the unit that owns the socket
    rawtracepoint: tcp_receive_reset
    labels:
      state:
        value: args.sk.__sk_common.skc_state
        map: {TCP_SYN_SENT: connecting, TCP_SYN_RECV: connecting, TCP_ESTABLISHED: established}
        default: closing
      unit: unit(args.sk)
