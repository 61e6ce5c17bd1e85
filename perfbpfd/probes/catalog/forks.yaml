probes:
  forks:
    help: New processes and threads, by the unit of their parent
    tracepoint: sched:sched_process_fork
    labels: [unit]
