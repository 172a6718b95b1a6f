"""PyTorch modules with packed weights, and the engine's layers, each of which is a few calls of a back end."""

from nybble.nn.attention import DeltaNetLayer, Rope, SelfAttention
from nybble.nn.feed_forward import FeedForward, Mixture
from nybble.nn.layer import Layer, Parallel, PostNorm, State, Step
from nybble.nn.loading import load_gguf
from nybble.nn.modules import Embedding, Experts, Linear

__all__ = [
    "DeltaNetLayer",
    "Embedding",
    "Experts",
    "FeedForward",
    "Layer",
    "Linear",
    "Mixture",
    "Parallel",
    "PostNorm",
    "Rope",
    "SelfAttention",
    "State",
    "Step",
    "load_gguf",
]
