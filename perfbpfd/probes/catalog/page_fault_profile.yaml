probes:
  page_fault_profile:
    help: Page faults, by unit, with the stack of one in 16
    hot: true
    perf_event: page-faults
    labels: [unit]
    profile: [user, kernel]
    sample: 16
    expire: 1h
