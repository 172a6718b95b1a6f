"""How attention is shared among programs. The host picks the tiles, and each program finds its own.

A replayed step does not know how long its sequences are, nor which are padding. So the device deals programs to
sequences in proportion to their work, and one long context among short ones is split finely.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from nybble.backends.cache_codes import FLOAT_TYPES
from nybble.backends.gpu.cache import MOST_SPLIT_PROGRAMS
from nybble.backends.gpu.heads import Geometry, Inputs
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.records import PAGE, Batch, KVCache


@dataclass(frozen=True)
class Tile:
    rows: int
    used_rows: int  # a power of two; no tile has more live rows
    keys: int  # in each turn of the loop
    skip_masks: bool  # where every row sees every key
    copied: bool  # whether the copy engine brings those keys


@dataclass(frozen=True)
class Tiling(Tile):
    single: bool  # for sequences of one token, which is taken straight from the projections
    apart: bool  # whether the launch leaves out the other kind: the longer ones, or those of one token
    sequences: int  # a power of two; there are no more
    most_splits: int  # programs that may share the keys of a tile: a power of two
    least_keys: int  # for each of them: fewer would not repay the merge
    warps: int
    stages: int
    resident: int  # see `Target.launch`
    release: bool  # whether the next kernel may start early: see `await_inputs`


def is_single(batch: Batch, deterministic: bool) -> bool:
    return batch.longest == 1 and not deterministic


def lanes_for(sequences: int, hurried: bool = False) -> int:
    """Kernels look at all sequences at once. Each width is another kernel, but one within a warp needs no barriers."""
    if hurried and sequences <= 32:
        return 1 if sequences == 1 else 32
    return max(power_of_two(sequences), 128)


def tiling(
    target: Target, g: Geometry, batch: Batch, cache: KVCache, operand: torch.dtype, deterministic: bool, apart: bool
) -> tuple[Tiling, int, int]:
    """The tiles, how many programs to launch, and how many for each KV head would fill the device."""
    single, packed = is_single(batch, deterministic), cache.type not in FLOAT_TYPES
    sequences, row_bytes = len(batch.starts) - 1, g.padded * operand.itemsize
    tile = _tile(target, g, batch, cache, operand, deterministic)

    # Floats stream through shared memory, where the page table takes half of the stages, so five keep two tiles in
    # flight. Single tokens and packed rows do better with several programs on a processor, which cover each other.
    deep = not packed and (tile.rows + 6 * tile.keys) * row_bytes < target.shared_memory
    stages = 5 if deep and not single else 3 if deep or tile.copied else 1
    crowd = 4 if packed and tile.rows == 16 else 3 if single or g.padded <= 64 else 256 // g.padded
    wanted = max(crowd, 1) * target.processors // g.kv_heads
    most_splits, least_keys, programs = _splitting(g, batch, tile, wanted, packed, deterministic)

    sparse = single and not packed and programs <= target.processors
    warps, release = 8 if tile.rows * g.padded > 8192 or sparse else 4, sparse and row_bytes <= 256
    is_small = g.padded <= 64 if tile.copied else single and not sparse and tile.rows == 16 and g.padded <= 128
    resident = 512 if is_small and operand.itemsize == 2 else 0
    apart |= single and len(batch.positions) != sequences
    chosen = Tiling(
        **vars(tile), single=single, apart=apart, sequences=lanes_for(sequences, single), most_splits=most_splits,
        least_keys=least_keys, warps=warps, stages=stages, resident=resident, release=release,
    )  # fmt: skip
    return chosen, programs, wanted


def _tile(target: Target, g: Geometry, batch: Batch, cache: KVCache, operand: torch.dtype, deterministic: bool) -> Tile:
    """Queries and a tile each of keys and values fit in shared memory, and a thread has at most 128 sums."""
    single, most_rows = is_single(batch, deterministic), power_of_two(batch.longest * g.group)
    room = min(target.shared_memory // (4 * g.padded * operand.itemsize), 16384 // g.padded, PAGE)
    keys = max(power_of_two(room + 1) // 2, 16) if operand.itemsize == 2 else 16  # float32 dots are unrolled in full
    rows = max(most_rows if single else keys if deterministic else min(most_rows, keys), 16)
    skip_masks, plain = rows >= 64 and not deterministic, cache.tensors[0].dtype == operand and g.size == g.padded
    copied = skip_masks and plain and not single and target.copies_tiles
    if copied and g.padded == 256 and len(batch.positions) * g.heads >= 128 * target.processors:
        rows = 128  # a processor has room for one program, so each of its two groups of warps needs 64 rows
    return Tile(rows, min(rows, most_rows), keys, skip_masks, copied)


def _splitting(
    g: Geometry, batch: Batch, tile: Tile, wanted: int, packed: bool, deterministic: bool
) -> tuple[int, int, int]:
    """The most splits of a tile, the least keys in one, and enough programs for any lengths of context."""
    single, rows, sequences = is_single(batch, deterministic), len(batch.positions) * g.group, len(batch.starts) - 1
    tiles = sequences if single else ceil_div(rows, tile.rows) + max(sequences - 1, 0)  # at most
    # One program merges a tile's splits, so the more sums it has, the fewer splits pay.
    most_splits = min(max(65536 // (tile.used_rows * g.padded), 32 if packed else 16), 128)
    least_keys = 128 if single else 256
    programs = min(tiles * min(most_splits, ceil_div(batch.pages.shape[1] * PAGE, least_keys)), tiles + wanted)
    is_full = not single and rows >= wanted * tile.rows
    if deterministic or is_full or programs * g.kv_heads > MOST_SPLIT_PROGRAMS:
        most_splits, programs = 1, tiles
    return most_splits, least_keys, programs * g.kv_heads


class Share(NamedTuple):
    """A tile of (token, head) rows, and one of `splits` parts of its keys. Those programs lie `kv_heads` apart."""

    kv_head: Any
    sequence: Any
    first_token: Any  # of the sequence
    first_row: Any
    count: Any  # of rows; none for a spare program
    split: Any
    splits: Any


@triton.jit
def extents(inputs: Inputs, s: tl.tensor, sequences: tl.tensor) -> tl.tuple:
    """How many tokens each of the sequences `s` brings, and how many it then has."""
    ends = tl.load(inputs.starts + s + 1, s < sequences, 0)
    lengths = ends - tl.load(inputs.starts + s, s < sequences, 0)
    return lengths, tl.load(inputs.positions + ends - 1, lengths > 0, -1) + 1


@triton.jit
def whose_turn(counts: tl.tensor, turn: tl.tensor, tags: tl.tensor, base: tl.tensor = 0) -> tl.tuple:
    """Sequences take `counts` turns each. One's tag, and its `base` plus its turns to come; zeros after the last."""
    after = tl.cumsum(counts) - 1 - turn
    both = tl.sum(tl.where((after >= 0) & (after < counts), (base + after).to(tl.int64) << 32 | tags, 0))
    return both.to(tl.int32), (both >> 32).to(tl.int32)


@triton.jit
def find(
    inputs: Inputs, sequences: tl.tensor, wanted: tl.tensor, window: tl.tensor, G: tl.constexpr, T: tl.constexpr
) -> Share:
    """Each tile gets a program, or its part of the `wanted` ones, rounded down, if that is more."""
    program, kv_head, s = tl.program_id(0) // G.kv_heads, tl.program_id(0) % G.kv_heads, tl.arange(0, T.sequences)
    PLAIN: tl.constexpr = T.single and not T.apart  # then token s is sequence s, which saves waiting for a load
    if PLAIN:
        lengths, contexts = (s < sequences).to(tl.int32), tl.load(inputs.positions + s, s < sequences, 0) + 1
    else:
        lengths, contexts = extents(inputs, s, sequences)
    taken = lengths == 1 if T.single else lengths > (1 if T.apart else 0)
    tiles, parts = tl.where(taken, tl.cdiv(lengths * G.group, T.rows), 0), 1
    if T.most_splits > 1:
        keys = contexts if window is None else tl.minimum(contexts, window)
        # The 1 keeps a whole number from being rounded down.
        due = (keys.to(tl.float32) * wanted + 1) / tl.maximum(tl.sum(keys.to(tl.float32) * tiles), 1.0)
        parts = tl.maximum(tl.minimum(due.to(tl.int32), tl.minimum(tl.cdiv(keys, T.least_keys), T.most_splits)), 1)

    found, later = whose_turn(tiles * parts, program, s << 8 | parts)
    sequence, splits = found >> 8, tl.maximum(found & 255, 1) if T.most_splits > 1 else 1

    first_token = sequence if PLAIN else tl.load(inputs.starts + sequence)
    end = sequence + 1 if PLAIN else tl.load(inputs.starts + sequence + 1)
    first_row = 0 if T.single else later // splits * T.rows  # late tiles have most keys, so they go first
    count = tl.where(found == 0, 0, tl.minimum((end - first_token) * G.group - first_row, T.rows))
    return Share(kv_head, sequence, first_token, first_row, count, splits - 1 - later % splits, splits)
