probes:
  cpu_profile:
    help: Samples of what busy CPUs run, at 19 per second on each, by unit and with their stacks
    # An odd rate does not keep step with timers.
    any:
      # A CPU with no task is busy too while it runs a softirq.
      - perf_event: {event: cpu-clock, frequency: 19}
        filter: pid != 0 || in_interrupt == 1
      - perf_event: {event: cpu-clock, frequency: 19}
        filter: pid != 0
    labels: [unit]
    profile: [user, kernel]
    expire: 1h
