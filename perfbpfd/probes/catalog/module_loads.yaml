probes:
  module_loads:
    help: Kernel modules loaded, by name
    tracepoint: module:module_load
    labels:
      module: args.name
    events:
      module: args.name
      pid: pid
      comm: comm
      unit: unit
