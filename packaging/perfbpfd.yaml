# perfbpfd reads every *.yaml file in this folder. After a change:
#
#   sudo perfbpfd check               # validate against this kernel; attaches nothing
#   sudo systemctl reload perfbpfd    # apply; probes that did not change keep counting

# Bundled probes. `perfbpfd list PATTERN` finds more of them, and kernel functions and tracepoints.
include: [default]

# Where /metrics is served. By default only this host can reach it.
#listen: 127.0.0.1:19435

# Records of probes that have `events`, as JSON lines. By default only `perfbpfd tail` sees them.
#event_log: /var/log/perfbpfd/events.jsonl

# Probes of your own. This one exports perfbpfd_clones_total{unit}.
#probes:
#  clones:
#    kprobe: kernel_clone
#    labels: [unit]
