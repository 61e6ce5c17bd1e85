probes:
  major_faults:
    help: Page faults that had to wait for storage, by unit
    perf_event: major-faults
    labels: [unit]
