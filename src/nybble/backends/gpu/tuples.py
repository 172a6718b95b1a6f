"""Between a tile whose last axis lies within each thread, and a tuple of tiles without that axis."""

import triton
import triton.language as tl


@triton.jit
def unstack(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """[..., COUNT] -> COUNT tensors [...]"""
    parts: tl.tuple = (tile,)
    for level in tl.static_range(5):
        if COUNT >> level > 1:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for i in tl.static_range(len(parts)):
                pairs = (
                    parts[i] if COUNT >> level == 2 else tl.reshape(parts[i], tile.shape[:-1] + [COUNT >> level + 1, 2])
                )
                even, odd = tl.split(pairs)
                evens += (even,)
                odds += (odd,)
            parts = evens + odds
    return parts


@triton.jit
def stack(parts: tl.tuple) -> tl.tensor:
    """Up to 32 tensors [...] -> [..., count], with the new axis inside each thread."""
    level = parts
    for _ in tl.static_range(5):
        if len(level) > 1:
            joined: tl.tuple = ()
            for i in tl.static_range(len(level) // 2):
                joined += (tl.join(level[i], level[i + len(level) // 2]),)
            level = joined
    return tl.reshape(level[0], parts[0].shape + [len(parts)])
