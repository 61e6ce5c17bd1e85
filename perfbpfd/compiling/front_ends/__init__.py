"""The four ways to write a probe: generated code, C for bcc, an object, and a file of ebpf_exporter's.

Each is a front end that turns a plan into a build, which is hooks and parts. Only builder.py asks which it has.
"""
