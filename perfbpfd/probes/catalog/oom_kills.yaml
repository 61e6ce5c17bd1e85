probes:
  oom_kills:
    help: Processes that the kernel killed for lack of memory, by victim
    any:
      # The first runs for the chosen victim. With memory.oom.group, the second runs for each process of its cgroup.
      - function: [oom_kill_process, oom_kill_memcg_member]
        # The kernel spares its own threads, init and those that must never be killed. One that is exiting already,
        # as the chosen victim then is, has SIGNAL_GROUP_EXIT.
        filter: >-
          (args.oc.chosen if function == oom_kill_process else args.task).signal.flags & 4 == 0,
          function == oom_kill_process || args.task.flags & 0x200000 == 0,
          function == oom_kill_process || args.task.tgid != 1,
          function == oom_kill_process || args.task.signal.oom_score_adj != -1000
    # The running task is the one that asked for memory, which need not be the one that dies.
    labels:
      comm: (args.oc.chosen if function == oom_kill_process else args.task).group_leader.comm
      unit: unit(args.oc.chosen if function == oom_kill_process else args.task)
    events:
      pid: (args.oc.chosen if function == oom_kill_process else args.task).tgid
      comm: (args.oc.chosen if function == oom_kill_process else args.task).group_leader.comm
      cgroup: cgroup(args.oc.chosen if function == oom_kill_process else args.task)
      constraint: CONSTRAINT_MEMCG if str(args.message) ~ "Memory cgroup*" else args.oc.constraint
