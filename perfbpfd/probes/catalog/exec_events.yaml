probes:
  exec_events:
    help: Programs started, each with an event that has its arguments
    rawtracepoint: sched_process_exec
    events:
      pid: pid
      ppid: ppid
      uid: uid
      unit: unit
      file: args.bprm.filename
      argv: {value: argv(task), size: 511}
