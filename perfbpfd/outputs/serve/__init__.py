"""The HTTP endpoint. The package `front` is the process that faces the network, and the rest is the daemon's side."""
