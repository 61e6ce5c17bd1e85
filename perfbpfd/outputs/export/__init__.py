"""What leaves the daemon: snapshots and their formats, profiles, the status page, and events."""
