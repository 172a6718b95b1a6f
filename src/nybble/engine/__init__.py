"""Runs many requests on one model at once.

`scheduler`, `cache`, `pool` and `speculation` decide in plain integers; `runner` turns their decisions into tensors.
"""

from nybble.engine.loop import Engine, Stats
from nybble.engine.options import Sampling
from nybble.engine.request import Completion, Piece, Request

__all__ = ["Completion", "Engine", "Piece", "Request", "Sampling", "Stats"]
