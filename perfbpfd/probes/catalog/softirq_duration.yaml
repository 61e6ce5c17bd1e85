probes:
  softirq_duration:
    help: Time spent in each run of a softirq handler, by kind
    hot: true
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
