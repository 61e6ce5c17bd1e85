probes:
  udp_receive_drops:
    help: UDP datagrams dropped for lack of buffer space, by port and by the unit that owns the socket
    any:
      # The tracepoint has fired for IPv6 too since before it had the packet.
      - {rawtracepoint: udp_fail_queue_rcv_skb, filter: args.skb != 0}
      - {function: __udp_enqueue_schedule_skb, filter: retval < 0}
    labels:
      port: {value: args.sk.__sk_common.skc_num, map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
