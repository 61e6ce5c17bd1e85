"""The ways out: formats, the endpoint, the daemon and the commands."""
