probes:
  module_loads:
    help: Kernel modules loaded, by name
    tracepoint: module:module_load
    labels:
      module: {value: args.name, size: 63}
    events:
      module: args.name
      pid: pid
      comm: comm
      unit: unit
