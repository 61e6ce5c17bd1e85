probes:
  exits:
    program:
      file: exits.bpf.o
      events: {records: exit}
      metrics:
        processes: {help: Processes that have ended}
        lost: {help: Events that found the ring buffer full}
