"""Frozen specs, types, layouts and errors. Nothing here touches the kernel."""
