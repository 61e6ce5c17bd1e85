probes:
  forks:
    help: New processes and threads, by the unit of their parent
    # Unlike sched_process_fork, this also fires for the threads of io_uring and vhost.
    rawtracepoint: task_newtask
    labels: [unit]
