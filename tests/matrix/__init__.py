"""`make test-matrix`: the same trials on every supported kernel, architecture and toolchain."""
