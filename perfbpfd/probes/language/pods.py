"""The map in which a program finds the names of a pod. The daemon fills it.

A key is the start of the pod's UID as a cgroup's path spells it. A value is the namespace, and then the pod's name.
"""

from __future__ import annotations

KEY_SIZE = 32
NAMESPACE_SIZE = 64
NAME_SIZE = 256
VALUE_SIZE = NAMESPACE_SIZE + NAME_SIZE
# A node runs 110 pods by default. Each has up to two keys.
MOST_PODS = 1024
MAP_ENTRIES = 2 * MOST_PODS


def keys_of(uid: str) -> set[bytes]:
    """The systemd driver writes underscores for dashes."""
    return {spelling[:KEY_SIZE].encode() for spelling in (uid, uid.replace("-", "_"))}


def value_of(namespace: str, name: str) -> bytes:
    return namespace.encode().ljust(NAMESPACE_SIZE, b"\0") + name.encode().ljust(NAME_SIZE, b"\0")
