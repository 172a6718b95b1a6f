"""Looking up a grid's vectors. Matrix products first copy the grid to shared memory, where that is much quicker.

An entry is a word: a vector of eight as a nibble for each level, or a vector of four as its codes.
"""

from collections.abc import Iterable

import triton
import triton.language as tl

from nybble.backends.gpu.streams import Streams, field
from nybble.backends.gpu.vendor import dot4, load_shared, publish_shared, store_shared
from nybble.formats.layout import Layout


def room_for(layouts: Iterable[Layout]) -> int:
    """The bytes of shared memory that `stage` needs for these factors."""
    return 4 * sum(layout.grid_vectors for layout in set(layouts))


@triton.constexpr_function
def _offset(layout: Layout, first: Layout) -> int:
    return 0 if layout == first else 4 * first.grid_vectors


@triton.jit
def stage(factors: tl.tuple, room: tl.tensor) -> tl.tensor:
    """Copies the factors' grids to `room`, if there is any, and returns it."""
    if room is not None:
        for i in tl.static_range(len(factors)):
            if factors[i].w.grid is not None and (i == 0 or factors[i].w.layout != factors[0].w.layout):
                entry = tl.arange(0, tl.constexpr(factors[i].w.layout.grid_vectors))
                address = room + _offset(factors[i].w.layout, factors[0].w.layout) + 4 * entry
                store_shared(address, tl.load(factors[i].w.grid + entry))
        room = publish_shared(room)
    return room


@triton.jit
def staged(factors: tl.tuple, INDEX: tl.constexpr, room: tl.tensor) -> Streams:
    """A factor's streams, with its grid where `stage` has put it."""
    return _with_grid(factors[INDEX].w, factors[0].w, room)  # type: ignore[no-any-return]


@triton.jit
def _with_grid(w: Streams, first: Streams, room: tl.tensor) -> Streams:
    """Apart from `staged`, as Triton cannot assign a layout to a variable."""
    grid = w.grid if room is None else room + _offset(w.layout, first.layout)
    return Streams(w.low, w.high, w.side, w.block, grid, w.layout)


@triton.jit
def look_up(w: Streams, units: tl.tuple, INDEX: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The entry for one of a unit's vectors."""
    upper = field(units, w.layout.index.start, w.layout.index.width, INDEX) if w.layout.index.count else 0
    word, BYTE = units[0][INDEX // 4], INDEX % 4
    if w.grid.dtype.is_ptr():
        entry = tl.load(w.grid + (upper << 8 | word >> 8 * BYTE & 255))
    else:
        entry = load_shared(w.grid + dot4(word, 4 << 8 * BYTE, upper * 1024, PTX))
    return entry
