"""The Engine as a service: signals, systemd's notices, the endpoint and the control socket."""
