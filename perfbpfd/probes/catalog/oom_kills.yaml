probes:
  oom_kills:
    help: Processes killed for lack of memory, by victim
    kprobe: oom_kill_process
    # The running task is the one that asked for memory, which need not be the one that dies.
    labels:
      comm: args.oc.chosen.group_leader.comm
      unit: unit(args.oc.chosen)
    events:
      pid: args.oc.chosen.tgid
      comm: args.oc.chosen.group_leader.comm
      cgroup: cgroup(args.oc.chosen)
      constraint: args.oc.constraint
