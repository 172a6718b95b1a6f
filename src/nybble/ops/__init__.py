"""The public operations. Each checks its arguments, then runs on the device that holds them."""

from nybble.ops.dense import acc, argsort, col2im_1d, copy, cross_entropy_loss, cross_entropy_loss_back, hadamard, route
from nybble.ops.packed import embedding, experts, glu, linear

__all__ = [
    "acc",
    "argsort",
    "col2im_1d",
    "copy",
    "cross_entropy_loss",
    "cross_entropy_loss_back",
    "embedding",
    "experts",
    "glu",
    "hadamard",
    "linear",
    "route",
]
