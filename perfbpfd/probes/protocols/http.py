"""HTTP/1.0 and HTTP/1.1."""

from perfbpfd.probes.protocols.base import Field, Protocol

PROTOCOLS = [Protocol("http", (Field("method", words=2), Field("status", is_late=True)), text="path", has_scan=True)]
