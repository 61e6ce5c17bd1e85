probes:
  udp_receive_drops:
    help: UDP datagrams dropped for lack of buffer space, by port and by the unit that owns the socket
    rawtracepoint: udp_fail_queue_rcv_skb
    labels:
      port: {value: args.sk.__sk_common.skc_num, map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
