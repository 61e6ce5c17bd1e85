"""Real programs under uprobes, compared with counts that perfbpfd has no part in. See docs/development.md."""
