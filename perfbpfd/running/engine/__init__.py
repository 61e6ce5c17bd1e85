"""Running probes: the Engine, the difference between two configurations, and each live probe."""
