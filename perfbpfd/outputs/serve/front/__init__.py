"""The front: the child process that parses HTTP and TLS, and can do nothing else."""
