"""Facts about this machine (types, symbols, binaries, cgroups), and the watchers that notice when they change."""
