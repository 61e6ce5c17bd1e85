probes:
  hardirq_duration:
    help: Time spent in each run of a device's interrupt handler, by the handler's name
    hot: true
    rawtracepoint: irq_handler_entry
    labels:
      handler: {value: args.action.name, size: 63}
    latency:
      key: [cpu]
      until: {rawtracepoint: irq_handler_exit}
      buckets: [1us, 2.5us, 10us, 25us, 100us, 250us, 1ms, 10ms]
