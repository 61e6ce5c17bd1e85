"""From kernel memory to totals, stacks and the list of the host's BPF programs."""
