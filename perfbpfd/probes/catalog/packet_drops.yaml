probes:
  packet_drops:
    help: Packets that the kernel's network stack dropped, by reason and protocol
    rawtracepoint: kfree_skb
    labels:
      reason: args.reason
      protocol:
        value: ntohs(args.skb.protocol)
        map: {0x0800: ipv4, 0x86dd: ipv6, 0x0806: arp}
        default: other
