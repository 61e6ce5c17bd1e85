"""The parts that a probe is made of, beside its hooks. Each owns its maps; base.py has their common life cycle."""
