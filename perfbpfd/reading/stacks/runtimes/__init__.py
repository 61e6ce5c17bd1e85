"""The runtimes whose own functions get frames. Each is a folder; base.py has the interface, and known.py lists them."""
