probes:
  page_fault_profile:
    help: Page faults, by unit, with the stack of one in 16
    hot: true
    any:
      # A fault that has to be tried again counts when it is done.
      - {function: handle_mm_fault, filter: retval & VM_FAULT_RETRY == 0}
    labels: [unit]
    profile: [user, kernel]
    sample: 16
    expire: 1h
