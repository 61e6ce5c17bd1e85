probes:
  oom_kills:
    help: Processes killed for lack of memory, by victim
    kprobe: oom_kill_process
    labels:
      comm: args.oc.chosen.comm
      unit: unit(args.oc.chosen)
    events:
      pid: args.oc.chosen.tgid
      comm: args.oc.chosen.comm
      cgroup: cgroup(args.oc.chosen)
      constraint: args.oc.constraint
