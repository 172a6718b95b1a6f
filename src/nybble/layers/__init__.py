"""The decoder's layers, each of which is a few calls of a back end. Building them needs no PyTorch."""

from nybble.layers.attention import DeltaNetLayer, Rope, SelfAttention
from nybble.layers.feed_forward import FeedForward, Mixture
from nybble.layers.layer import Layer, Parallel, PostNorm, Scaled, State, Step, within

__all__ = [
    "DeltaNetLayer",
    "FeedForward",
    "Layer",
    "Mixture",
    "Parallel",
    "PostNorm",
    "Rope",
    "Scaled",
    "SelfAttention",
    "State",
    "Step",
    "within",
]
