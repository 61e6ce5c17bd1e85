"""Turns YAML, with its expressions and filters, into frozen specs. Nothing here touches the kernel."""
