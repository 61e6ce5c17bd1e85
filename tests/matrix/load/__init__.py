"""The group `load`: each bundled probe under real load, beside the kernel's counter or the tool's own figure.

Start at `trials.py`. The loads themselves are in `loads/`.
"""
