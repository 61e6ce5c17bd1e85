"""From a spec to a plan, to C, to bytecode."""
