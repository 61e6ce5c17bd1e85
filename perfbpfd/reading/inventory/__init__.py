"""The BPF programs loaded on the host, and their symbols."""
