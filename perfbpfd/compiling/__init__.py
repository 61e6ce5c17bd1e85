"""From a probe's spec to bytecode: the compiler that writes C, and the loaders that build it."""
