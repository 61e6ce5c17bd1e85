# The configuration of every node. The pods reload it by themselves, a minute or two after `kubectl apply -k`.
include: [default]
owner_labels: [namespace, pod, container]

# Records of probes that have `events`, for `kubectl logs`.
#event_log: stdout

#probes:
#  clones:
#    kprobe: kernel_clone
#    filter: namespace == shop
#    labels: [pod, container]
