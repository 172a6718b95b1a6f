"""Layers: each holds weights, and is a few calls of a back end's operations."""

from nybble.nn.attention import DeltaNetLayer, Rope, SelfAttention
from nybble.nn.feed_forward import Experts, FeedForward
from nybble.nn.layer import Layer, Parallel, PostNorm, State, Step

__all__ = [
    "DeltaNetLayer",
    "Experts",
    "FeedForward",
    "Layer",
    "Parallel",
    "PostNorm",
    "Rope",
    "SelfAttention",
    "State",
    "Step",
]
