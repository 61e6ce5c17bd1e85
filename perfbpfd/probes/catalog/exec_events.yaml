probes:
  exec_events:
    help: Programs started, each with an event that has its arguments
    tracepoint: sched:sched_process_exec
    events:
      pid: pid
      ppid: ppid
      uid: uid
      unit: unit
      file: args.filename
      argv: {value: argv(task), size: 511}
