"""The names of PCI vendors, devices and classes, from the distribution's pci.ids."""

from __future__ import annotations

import os
import re
from pathlib import Path

_DATABASES = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids")
_MISSING = b"missing pci.ids db"


def _database() -> bytes | None:
    """It is read anew each time, since a name is looked up once and the file takes a megabyte."""
    return next((Path(path).read_bytes() for path in _DATABASES if os.path.exists(path)), None)


def _entry(text: bytes, beginning: bytes) -> tuple[bytes, bytes] | None:
    """The name on the line with this beginning, and the lines below it that are indented or comments."""
    found = re.search(rb"\n%s  (.*)((?:\n[\t#].*)*)" % beginning, text)
    return (found[1], found[2]) if found else None


def vendor(number: int) -> bytes:
    if (text := _database()) is None:
        return _MISSING
    found = _entry(text, b"%04x" % number)
    return found[0] if found else b"unknown pci vendor: 0x%02x" % number


def device(number: int) -> bytes:
    if (text := _database()) is None:
        return _MISSING
    maker = _entry(text, b"%04x" % (number >> 16))
    found = maker and _entry(maker[1], b"\t%04x" % (number & 0xFFFF))
    return found[0] if found else b"unknown pci device: 0x%04x" % number


def class_(number: int) -> bytes:
    if (text := _database()) is None:
        return _MISSING
    found = _entry(text, b"C %02x" % number)
    return found[0] if found else b"unknown pci class: 0x%02x" % number


def subclass(number: int) -> bytes:
    major, minor = divmod(number, 256)
    whole = _entry(_database() or b"", b"C %02x" % major)
    if whole is None:
        return class_(major)
    found = _entry(whole[1], b"\t%02x" % minor)
    return found[0] if found else b"unknown pci subclass: 0x%02x (class 0x%02x)" % (minor, major)
