probes:
  module_loads:
    help: Kernel modules loaded, by name
    any:
      - {function: do_init_module, filter: retval == 0}
    labels:
      module: {value: args.mod.name, size: 63}
    events:
      module: args.mod.name
      pid: pid
      comm: comm
      unit: unit
