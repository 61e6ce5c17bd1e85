probes:
  execs:
    help: Programs started, by unit
    rawtracepoint: sched_process_exec
    labels: [unit]
