"""The records that operations take. T counts tokens, S sequences, K inputs, N outputs and E experts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nybble.formats import Format

if TYPE_CHECKING:
    from torch import Tensor

Precision = Literal["fast", "bf16", "tf32", "f32"]
# gelu is the tanh form. clamped is gpt-oss's: g * sigmoid(1.702 g) * (u + 1), with g <= 7 and |u| <= 7.
Activation = Literal["silu", "gelu", "clamped"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_0", "q4_0", "iq4_nl"]

# What the rows of a pick need, each kind with all before it: the largest logit, a draw, top-k, and top-p without top-k.
Picking = Literal["greedy", "weighted", "ranked", "nucleus"]

PAGE = 64  # tokens in a page of the KV cache
CLAMP, CLAMPED_SLOPE = 7.0, 1.702


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights as one back end keeps them. Only that back end reads `streams`."""

    format: Format
    shape: tuple[int, ...]  # [N, K] or [E, N, K]
    streams: tuple[Tensor, ...]

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(stream.nbytes for stream in self.streams)


class Projection(NamedTuple):
    """x -> x matrix^T * scale + bias"""

    matrix: Matrix
    bias: Tensor | None = None  # float32 [N] or [E, N]
    scale: Tensor | None = None  # float32 [1] or [E]


class Norm(NamedTuple):
    """x -> x / sqrt(mean(x^2) + eps) * weight, over the last axis"""

    weight: Tensor  # float32
    eps: float


@dataclass(eq=False)
class Routing:
    """The experts that each token visits. An id out of range picks a matrix of zeros."""

    ids: Tensor  # int32 [T, k]
    weights: Tensor | None = None  # float32 [T, k]
    schedule: Any = field(default=None, repr=False)  # what a back end derived from `ids`, kept for its next use


class Batch(NamedTuple):
    """Which tokens a step holds. Those of a sequence are neighbours, at rising, consecutive positions.

    All tensors are int32, and may change between replays of a step. `longest` may not.
    """

    positions: Tensor  # [T]
    owners: Tensor  # [T]: each token's sequence
    starts: Tensor  # [S + 1]: each sequence's first token, then T
    pages: Tensor  # [S, pages]: the page of positions [i * PAGE, (i + 1) * PAGE). Unread outside the window
    slots: Tensor  # [S]: each sequence's recurrent state
    longest: int  # no sequence has more tokens in this step


class KVCache(NamedTuple):
    """One layer's pages. The tensors' first axis is the page; only the back end knows the rest."""

    type: CacheType
    tensors: tuple[Tensor, ...]
    scratch: Tensor | None = None  # for the back end's own use


@dataclass(frozen=True, eq=False)
class Attention:
    """What a layer does between its projections. Norms are over a head, and come before the rotation."""

    scale: float
    rotate_halves: bool = False  # pair dimension i with i + R, rather than 2i with 2i + 1
    window: int | None = None  # a token sees this many keys, its own included
    sinks: Tensor | None = None  # float32 [heads]: a score that joins the softmax and has no value
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """A Gated DeltaNet layer between its projections. Value head h uses key head h % key_heads."""

    key_heads: int
    convolution: Tensor  # float32 [channels, taps]; the last tap meets the current token
    decay_rate: Tensor  # float32 [value heads], negative
    decay_bias: Tensor  # float32 [value heads]
    norm: Norm  # over a value head; its eps also serves the L2 norms of queries and keys


class RecurrentState(NamedTuple):
    """One layer's state for each slot, in float32. A sequence at position 0 starts from zeros, whatever is here."""

    history: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs, oldest first
    memory: Tensor  # [slots, value heads, key size, value size]


class Draw(NamedTuple):
    """How one row of logits gives a token. A filter keeps whatever ties with its last token."""

    coldness: float = 0  # 1 / temperature; 0 takes the first largest logit
    top_k: float = 0  # 0 is off
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0  # inverts the distribution, in the vocabulary's order; a multiple of 2^-24 below 1


# A token's weight is a whole number, this for the likeliest. Sums are then exact, whatever their order.
FULL_WEIGHT = 2.0**32
