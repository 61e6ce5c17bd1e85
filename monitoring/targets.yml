# One address a host. Prometheus notices changes to this file without a reload.
- targets:
    - 127.0.0.1:19435
