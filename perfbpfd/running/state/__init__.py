"""What outlives the process: a probe's identity, its journal, and systemd's descriptor store."""
