"""YAML, expressions and filters to frozen specs. Nothing here touches the kernel."""
