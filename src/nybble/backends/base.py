"""The operations that models are made of. Each back end implements them all, and decides what to fuse."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy.typing as npt
import psutil

from nybble.backends.records import (
    Activation,
    Attention,
    Batch,
    CacheType,
    DeltaNet,
    KVCache,
    Matrix,
    Norm,
    Picking,
    Precision,
    Projection,
    RecurrentState,
    Routing,
)
from nybble.formats import Format

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from nybble.backends.encoder import Search


@dataclass(frozen=True)
class Backend(ABC):
    """Arguments are trusted: `nybble.ops` and the model loader validate them.

    Activations are float32 with a contiguous last axis; their other axes may have any stride, so views of a fused
    projection need no copy. `glu`, `attention` and `delta_net` may return the narrower type that `precision` allows,
    and only `linear` takes that. No operation changes an argument, other than a cache or a state.
    """

    device: torch.device
    precision: Precision = "fast"
    deterministic: bool = False  # a token's results do not depend on what else is in its step

    @abstractmethod
    def describe(self) -> str:
        """One line: the hardware, and which kernels run on it."""

    # Weights

    @abstractmethod
    def store(self, data: npt.NDArray[Any], format: Format, shape: tuple[int, ...]) -> Matrix:
        """Reorders a file's bytes, uint8 [*shape[:-1], row bytes], which may be read-only and are not kept."""

    @abstractmethod
    def fetch(self, matrix: Matrix) -> npt.NDArray[Any]:
        """The bytes that `store` was given."""

    @abstractmethod
    def dequantize(self, matrix: Matrix, dtype: torch.dtype = ...) -> Tensor:
        """In float32, the default, exactly what ggml decodes."""

    @abstractmethod
    def dequantize_rows(self, matrix: Matrix, expert: int, rows: range, dtype: torch.dtype) -> Tensor:
        """[len(rows), K] of one expert (0 without experts), and no other row. `rows` starts at a multiple of 64.

        It may be a view of the weights.
        """

    @abstractmethod
    def embedding(self, ids: Tensor, matrix: Matrix, scale: float = 1.0) -> Tensor:
        """int32 [T] -> [T, K]: those rows times `scale`, and zeros for an id out of range."""

    @abstractmethod
    def search(self, threads: int = 1) -> Search:
        """The encoders, from floats to blocks. On the CPU, each call is divided among `threads`."""

    # Projections

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        projections: Sequence[Projection],
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        """[T, K] -> [T, sum of N]: the projections of norm(x) side by side, plus `residual`.

        With `routing`: one stack of experts and no residual, and [T, K] or [T, k, K] -> [T, k, N].
        """

    @abstractmethod
    def glu(
        self,
        x: Tensor,
        gate: Projection,
        up: Projection,
        activation: Activation = "silu",
        *,
        norm: Norm | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        """activation(gate(norm(x))) * up(norm(x)), with the shapes of `linear`."""

    def product(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """`linear` as a PyTorch program wants it: x has any strides and float type, and the result has that type."""
        projection = Projection(matrix, None if bias is None else bias.float().contiguous())
        return self.linear(x.float().contiguous(), [projection]).to(x.dtype)

    def expansion(self, matrix: Matrix, tokens: int, dtype: torch.dtype) -> Callable[[], Tensor] | None:
        """A quick `dequantize`, if `product` would expand all of this matrix at once for so many tokens."""
        return None

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        """[T, K] -> [T, K]: norm(x) + residual."""

    @abstractmethod
    def route(self, logits: Tensor, top: int) -> Routing:
        """[T, E] -> the `top` largest, in falling order and the lower id first on a tie, weighted by their softmax."""

    @abstractmethod
    def combine(self, y: Tensor, weights: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """[T, k, N] and [T, k] -> [T, N]: the weighted sum over k, plus `residual`."""

    @abstractmethod
    def hadamard(self, x: Tensor) -> Tensor:
        """Each row's orthonormal Walsh-Hadamard transform, for contiguous [T, power of two] of any float type."""

    # Sequence mixing

    @abstractmethod
    def allocate_cache(self, pages: int, heads: int, head_size: int, type: CacheType) -> KVCache:
        """Leaves the memory untouched. Whatever an unwritten slot holds has no effect."""

    @abstractmethod
    def rotations(self, positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
        """int32 [T] and [R] -> [T, 2, R]: `magnitude` times the cosine and sine of their float32 products."""

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spec: Attention,
        cache: KVCache,
        batch: Batch,
        *,
        rotations: Tensor | None = None,
        gate: Tensor | None = None,
        append: bool = True,
    ) -> Tensor:
        """q [T, heads, D], k and v [T, KV heads, D] -> [T, heads * D], times sigmoid(gate [T, heads, D]).

        Normalises, rotates the first 2R dimensions of q and k, appends k and v to the cache, and attends causally.
        Without `append` the cache already holds this step, and k and v give only their shape.
        """

    @abstractmethod
    def delta_net(
        self,
        qkv: Tensor,
        decay: Tensor,
        beta: Tensor,
        gate: Tensor,
        spec: DeltaNet,
        state: RecurrentState,
        batch: Batch,
    ) -> Tensor:
        """qkv [T, channels], decay and beta [T, value heads], gate [T, value heads * value size] -> as gate."""

    # Steps

    def compile(self, step: Callable[[], Tensor]) -> None:  # noqa: B027 (most back ends have nothing to gain)
        """Readies all the kernels of a step at once. It may call `step`: the operations then have no effect."""

    def recorded(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A faster `step`: each call has the effect of one. Its result lasts until any recorded step is next called.

        The step calls only this back end's operations and takes views. Its inputs are tensors that stay in place.
        One may be the result of another recorded step, which this one then leaves intact.
        """
        return step

    def apply(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`function(*tensors)`, for the rare arithmetic in a step that is plain PyTorch."""
        return function(*tensors)

    def delegate(self, host: Backend, step: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`step(*tensors)` on the CPU: it is a step of `host`'s, and its inputs and result are copied across."""
        return self.apply(lambda *given: step(*(tensor.cpu() for tensor in given)).to(self.device), *tensors)

    def pick(self, logits: Tensor, draws: Tensor, peaks: Tensor, tokens: Tensor, picking: Picking) -> None:
        """For use in `apply`: [R, V] and a float32 `Draw` a row -> each row's largest logit, and its int64 token.

        A row's token does not depend on the other rows. One with NaN gets a NaN peak, and still some valid token.
        """
        from nybble.backends.reference.sampling import pick

        peaks[:], tokens[:] = pick(logits, draws, picking)

    def upload(self, values: npt.NDArray[Any], into: Tensor) -> None:
        """Copies to the device without waiting for it. `values` is free to change afterwards."""
        into.copy_(into.new_tensor(values))

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. Calling the result waits for that copy, and for no later work."""
        copy = tensor.to("cpu", copy=True)
        return lambda: copy

    def free_memory(self) -> int:
        return free_host_memory()


def free_host_memory() -> int:
    return int(psutil.virtual_memory().available)
