"""Short names for content."""

from __future__ import annotations

import hashlib
import json


def digest(content: object) -> str:
    """A hash of JSON data, the same in every process and release."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]
