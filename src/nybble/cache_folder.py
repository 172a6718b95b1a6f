"""The folder for what nybble can make again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """Where converted models and compiled kernels are kept: $NYBBLE_CACHE, or nybble in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nybble"
    return Path(os.environ.get("NYBBLE_CACHE") or default).expanduser()
