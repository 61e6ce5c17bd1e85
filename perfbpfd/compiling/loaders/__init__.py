"""Getting programs into the kernel: running bcc, the cache of its results, and loading bytecode."""
