"""A matrix as a kernel argument, and the loading of its units. `formats.layout` describes the streams.

A thread owns whole units of 32 weights. A loaded tile of them, of any shape, is a tuple of words for each stream.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nybble.backends.gpu.tuples import unstack
from nybble.backends.gpu.vendor import widened
from nybble.formats import layout

SIDE_START = tl.constexpr(layout.SIDE_START)


class Constant(tl.constexpr):  # type: ignore[misc]
    """A record inside a kernel argument. The compiler looks through a plain `constexpr`; the interpreter does not."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


class Streams(NamedTuple):
    """A kernel argument. Unit u of row r has the flat index r * units + u. A missing stream is None."""

    low: Any  # int32
    high: Any  # int32 or int16
    side: Any  # int16 or uint8
    block: Any  # int32 or int16
    grid: Any  # int32, or an address in shared memory: see `grids`
    layout: Constant


@triton.jit
def _load_words(
    stream: tl.tensor, index: tl.tuple, live: tl.tensor, BYTES: tl.constexpr,
    SHARED_BY: tl.constexpr = 1, SPREAD: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """The `BYTES` of each unit, as a tuple of words, or of one narrower integer."""
    words: tl.tuple = ()
    if BYTES > 0:
        pointers = stream
        for term in tl.static_range(len(index)):
            pointers += index[term] // SHARED_BY * max(BYTES // 4, 1)
        if BYTES > 4:
            WIDTH: tl.constexpr = 2 if BYTES == 8 else 4
            STEP: tl.constexpr = 4 * WIDTH if SPREAD else WIDTH
            if SPREAD:
                pointers += (index[1] & 3) * (WIDTH - BYTES // 4)
            pointers = tl.expand_dims(pointers, -1) + tl.arange(0, WIDTH)
            for part in tl.static_range(BYTES // 4 // WIDTH):
                vector = tl.load(pointers + part * STEP, tl.expand_dims(live, -1), 0, eviction_policy="evict_first")
                words += unstack(vector, WIDTH)
        else:
            words = (tl.load(pointers, live, 0),)
    return words


@triton.jit
def load_units(
    w: Streams, first: tl.tensor, thread: tl.tensor, held: tl.tensor, live: tl.tensor, SPREAD: tl.constexpr = False
) -> tl.tuple:
    """The units with flat index `first + thread + held`, or zeros where not `live`. No term carries into a new block.

    `first` is an int64 scalar. `held` tells a thread's units apart, and so becomes a constant in each load.
    The tile's last axis should run along the row: Triton deals it out to neighbouring threads.
    Floats may be `SPREAD`: each four threads then take turns with their units' bytes, 16 at a time.
    """
    L: tl.constexpr = w.layout
    # This hides the contiguity, so that all streams are dealt out alike.
    index = first, tl.minimum(thread, 1 << 30), tl.minimum(held, 1 << 30)
    return (
        _load_words(w.low, index, live, L.low_bytes, SPREAD=SPREAD),
        _load_words(w.high, index, live, L.high_bytes),
        _load_words(w.side, index, live, L.side_bytes),
        _load_words(w.block, index, live, L.block_bytes, L.block_units),
    )


@triton.jit
def as_words(units: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    """For units that were loaded in an earlier turn of a loop."""
    return [[widened(word, PTX) for word in stream] for stream in units]


@triton.jit
def field(units: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """A value of the `Span` with this start and width."""
    START: tl.constexpr = FIRST + INDEX * WIDTH
    return units[2 if START >= SIDE_START else 1][0].to(tl.int32) >> START % 32 & (1 << WIDTH) - 1
