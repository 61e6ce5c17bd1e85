"""All that is particular to ebpf_exporter: its file, its decoders, and how it makes series of a map."""
