probes:
  block_io_duration:
    rawtracepoint: block_rq_issue
    labels:
      device: args.rq.q.disk.disk_name
      operation:
        value: args.rq.cmd_flags & 0xff
        map: {REQ_OP_READ: read, REQ_OP_WRITE: write, REQ_OP_FLUSH: flush, REQ_OP_DISCARD: discard}
        default: other
    latency:
      key: [args.rq]
      until:
        rawtracepoint: [block_rq_complete, block_rq_requeue]
        filter: function == block_rq_complete
      buckets: [25us, 100us, 250us, 500us, 1ms, 2.5ms, 5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
      max_pending: 32768
  cpu_throttle_duration:
    fexit: throttle_cfs_rq
    filter: retval != 0
    labels:
      cgroup: cgroup(args.cfs_rq.tg)
      unit: unit(args.cfs_rq.tg)
    latency:
      key: [args.cfs_rq]
      until: {fentry: unthrottle_cfs_rq}
      buckets: [1ms, 5ms, 10ms, 25ms, 50ms, 75ms, 100ms, 250ms, 1s]
  execs:
    tracepoint: sched:sched_process_exec
    labels: [unit]
  ext4_duration:
    fentry: [ext4_file_read_iter, ext4_file_write_iter, ext4_file_open, ext4_sync_file]
    labels:
      operation:
        value: function
        map: {ext4_file_read_iter: read, ext4_file_write_iter: write, ext4_file_open: open, ext4_sync_file: sync}
      unit: unit
    latency:
      buckets: [10us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
  failed_opens:
    syscall: [openat, openat2]
    filter: retval < 0, retval > -512
    labels:
      error: errno(retval)
      unit: unit
  fault_signals:
    rawtracepoint: signal_generate
    filter: args.sig == 4 || args.sig == 6 || args.sig == 7 || args.sig == 8 || args.sig == 11
    labels:
      signal: signal(args.sig)
      comm: args.task.group_leader.comm
      unit: unit(args.task)
    events:
      signal: signal(args.sig)
      pid: args.task.tgid
      comm: args.task.group_leader.comm
      unit: unit(args.task)
  forks:
    tracepoint: sched:sched_process_fork
    labels: [unit]
  fsync_duration:
    syscall: [fsync, fdatasync]
    labels:
      syscall: function
      unit: unit
    latency:
      buckets: [100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s]
  module_loads:
    tracepoint: module:module_load
    labels:
      module: args.name
    events:
      module: args.name
      pid: pid
      comm: comm
      unit: unit
  oom_kills:
    kprobe: oom_kill_process
    labels:
      comm: args.oc.chosen.group_leader.comm
      unit: unit(args.oc.chosen)
    events:
      pid: args.oc.chosen.tgid
      comm: args.oc.chosen.group_leader.comm
      cgroup: cgroup(args.oc.chosen)
      constraint: args.oc.constraint
  packet_drops:
    rawtracepoint: kfree_skb
    labels:
      reason: args.reason
      protocol:
        value: ntohs(args.skb.protocol)
        map: {0x0800: ipv4, 0x86dd: ipv6, 0x0806: arp}
        default: other
  page_cache_adds:
    tracepoint: filemap:mm_filemap_add_to_page_cache
    labels: [unit]
  reclaim_stall:
    tracepoint: [vmscan:mm_vmscan_direct_reclaim_begin, vmscan:mm_vmscan_memcg_reclaim_begin]
    labels:
      shortage:
        value: function
        map:
          vmscan:mm_vmscan_direct_reclaim_begin: host
          vmscan:mm_vmscan_memcg_reclaim_begin: cgroup
      unit: unit
    latency:
      until:
        tracepoint: [vmscan:mm_vmscan_direct_reclaim_end, vmscan:mm_vmscan_memcg_reclaim_end]
      buckets: [100us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
  runqueue_wait:
    rawtracepoint: [sched_wakeup, sched_wakeup_new]
    filter: args.p.on_cpu == 0
    labels:
      unit: unit(args.p)
    latency:
      key: [args.p]
      until: {rawtracepoint: sched_switch, key: [args.next]}
      buckets: [10us, 25us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 1s]
  softirq_duration:
    rawtracepoint: softirq_entry
    labels:
      kind:
        value: args.vec_nr
        map:
          HI_SOFTIRQ: hi
          TIMER_SOFTIRQ: timer
          NET_TX_SOFTIRQ: net_tx
          NET_RX_SOFTIRQ: net_rx
          BLOCK_SOFTIRQ: block
          IRQ_POLL_SOFTIRQ: irq_poll
          TASKLET_SOFTIRQ: tasklet
          SCHED_SOFTIRQ: sched
          HRTIMER_SOFTIRQ: hrtimer
          RCU_SOFTIRQ: rcu
    latency:
      key: [cpu]
      until: {rawtracepoint: softirq_exit}
      buckets: [2.5us, 10us, 25us, 100us, 250us, 1ms, 2.5ms, 10ms, 100ms]
  syscall_errors:
    tracepoint: raw_syscalls:sys_exit
    filter: args.ret < 0, args.ret > -512, args.id >= 0
    labels:
      syscall: syscall(args.id)
      error: errno(args.ret)
      unit: unit
    max_series: 4096
  tcp_accept_wait:
    kprobe: tcp_init_transfer
    filter: args.bpf_op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB
    labels:
      port: {value: args.sk.__sk_common.skc_num, map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
    latency:
      key: [args.sk]
      until:
        kprobe: [security_sock_graft, inet_csk_destroy_sock]
        filter: function == security_sock_graft
      buckets: [100us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s]
  tcp_resets_received:
    rawtracepoint: tcp_receive_reset
    labels:
      state:
        value: args.sk.__sk_common.skc_state
        map: {TCP_SYN_SENT: connecting, TCP_SYN_RECV: connecting, TCP_ESTABLISHED: established}
        default: closing
      unit: unit(args.sk)
  tcp_retransmits:
    rawtracepoint: tcp_retransmit_skb
    labels:
      unit: unit(args.sk)
  udp_receive_drops:
    rawtracepoint: udp_fail_queue_rcv_skb
    labels:
      port: {value: args.sk.__sk_common.skc_num, map: {32768..65535: ephemeral}}
      unit: unit(args.sk)
  xfs_duration:
    fentry: [xfs_file_read_iter, xfs_file_write_iter, xfs_file_open, xfs_file_fsync]
    labels:
      operation:
        value: function
        map: {xfs_file_read_iter: read, xfs_file_write_iter: write, xfs_file_open: open, xfs_file_fsync: sync}
      unit: unit
    latency:
      buckets: [10us, 100us, 250us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 10s]
