probes:
  execs:
    help: Programs started, by unit
    tracepoint: sched:sched_process_exec
    labels: [unit]
