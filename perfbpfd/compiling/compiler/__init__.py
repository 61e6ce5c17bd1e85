"""From a spec to C, in three passes: check, lay out and emit. plan.py runs them; docs/compiler.md explains them."""
