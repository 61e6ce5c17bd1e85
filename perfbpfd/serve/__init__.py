"""The HTTP endpoint, with TLS and passwords."""
