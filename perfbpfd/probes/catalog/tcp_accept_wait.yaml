probes:
  tcp_accept_wait:
    help: Time that established connections wait to be accepted, by port and by the unit that listens
    function: tcp_init_transfer
    filter: args.bpf_op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB
    labels:
      port: {value: args.sk.__sk_common.skc_num, map: {32768..65535: ephemeral}}
    latency:
      key: [args.sk]
      until:
        # The second hook closes the books on a connection that nobody accepts.
        any:
          # With Multipath TCP, what is accepted stands for the subflow that came first.
          - function: [security_sock_graft, inet_csk_destroy_sock]
            key: [args.sk.as(mptcp_sock).first if args.sk.sk_protocol == IPPROTO_MPTCP else args.sk]
          - function: [security_sock_graft, inet_csk_destroy_sock]
        filter: function == security_sock_graft
        # By now, a connection to a socket that systemd opened has the unit that accepts it.
        labels:
          unit: unit(args.sk)
      timeout: 24h
      buckets: [100us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s]
    expire: 1h
