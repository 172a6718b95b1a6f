"""Gemma 4: Gemma 3 with layers that borrow a cache, embeddings for each layer, and experts beside a dense layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import TYPE_CHECKING

import numpy as np

from nybble.backends.records import Matrix, Norm, Projection
from nybble.errors import FormatError
from nybble.layers import Layer, Mixture, Parallel, PostNorm, Scaled, SelfAttention, Step
from nybble.models.gemma3 import Gemma3
from nybble.models.model import CacheShape

if TYPE_CHECKING:
    from torch import Tensor

_OWED_RANGE = (2.0**-24, 2.0**8)  # keeps the stream's squares, and the norms' eps, well inside float32


class Gemma4(Gemma3):
    # Each block ends by multiplying the residual stream by a number. That launch is saved by owing the product
    # instead: the true stream is `owed` times ours, and the norms that read and write it make up the difference.
    owed = 1.0

    def block(self, index: int) -> Iterator[Layer]:
        *layers, last = *super().block(index), *self.layer_embedding(index)
        if self.weights.has(scale := f"blk.{index}.layer_output_scale.weight"):
            self.owed *= self.weights.values(scale, 1).item()
        if not _OWED_RANGE[0] <= self.owed <= _OWED_RANGE[1]:
            last, self.owed = Scaled(last, self.owed), 1.0
        yield from (*layers, last)

    def input_norm(self, name: str) -> Norm:
        return self.reading(super().input_norm(name).weight)

    def reading(self, weight: Tensor) -> Norm:
        return Norm(weight, self.eps / self.owed**2)

    def post_norm(self, name: str) -> Norm:
        return Norm(super().post_norm(name).weight / self.owed, self.eps)

    def attention(self, index: int) -> SelfAttention:
        layer = super().attention(index)
        ones = self.weights.constant(np.ones(layer.head_size))
        return replace(layer, spec=replace(layer.spec, v_norm=Norm(ones, self.eps)))

    def attention_scale(self, heads: int, size: int) -> float:
        return 1.0

    def borrows_cache(self, index: int) -> bool:
        return index >= self.depth - self.settings.integer("attention.shared_kv_layers", 0, least=0, most=self.depth)

    def cache(self, index: int, shape: CacheShape) -> tuple[int, bool]:
        if not self.borrows_cache(index):
            return super().cache(index, shape)
        alike = [layer for layer in range(len(self.caches)) if self.slides(layer) == self.slides(index)]
        if not alike or self.caches[alike[-1]] != shape:
            raise FormatError(f"layer {index} shares keys and values, but no earlier layer has any of its kind")
        return alike[-1], True

    def qkv(self, index: int, queries: int, keys: int) -> tuple[Projection, ...]:
        at = f"blk.{index}.attn"
        if self.borrows_cache(index):
            self.weights.skip(f"{at}_k.", f"{at}_v.", f"{at}_k_norm.")
            return self.attention_inputs(index, {"q": queries})
        if self.slides(index) or self.weights.has(f"{at}_v.weight") or self.weights.has(f"{at}_qkv.weight"):
            return super().qkv(index, queries, keys)
        return self.attention_inputs(index, {"q": queries, "k": keys})

    def token_layer(self, index: int) -> Layer:
        at, dense = f"blk.{index}", super().token_layer(index)
        if not self.expert_count:
            return dense
        routed = Mixture(
            router_norm=self.reading(self.weights.vector(f"{at}.ffn_gate_inp.scale", self.width) / sqrt(self.width)),
            router=(Projection(self.weights.matrix(f"{at}.ffn_gate_inp.weight", self.expert_count, self.width)),),
            top=self.experts_used(index),
            stack=self.expert_stack(index, self.input_norm(f"{at}.pre_ffw_norm_2")),
        )
        return Parallel(
            PostNorm(dense, self.norm(f"{at}.post_ffw_norm_1", self.width)),
            PostNorm(routed, self.norm(f"{at}.post_ffw_norm_2", self.width)),
        )

    def layer_embedding(self, index: int) -> Iterator[Layer]:
        if inputs := self.layer_inputs:
            at, size = f"blk.{index}", len(inputs.norm.weight)
            gate = self.weights.projection(f"{at}.inp_gate", size, self.width, factor=self.owed)
            output = self.weights.projection(f"{at}.proj", self.width, size)
            yield PostNorm(LayerEmbedding(inputs, index, gate, output), self.post_norm(f"{at}.post_norm"))

    @cached_property
    def layer_inputs(self) -> LayerInputs | None:
        if not (size := self.settings.integer("embedding_length_per_layer_input", 0, least=0)):
            return None
        weights, rows = self.weights, self.depth * size
        return LayerInputs(
            table=weights.matrix("per_layer_token_embd.weight", self.vocabulary, rows),
            projection=weights.projection("per_layer_model_proj", rows, self.width, factor=1 / sqrt(self.width)),
            norm=Norm(weights.vector("per_layer_proj_norm.weight", size) / sqrt(2), self.eps),
        )


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """[T, layers, size]: for each layer, the sum over sqrt(2) of a looked-up and a projected embedding."""

    table: Matrix
    projection: Projection
    norm: Norm

    def __call__(self, step: Step) -> Tensor:
        backend, size = step.backend, len(self.norm.weight)
        looked_up = backend.embedding(step.tokens, self.table, sqrt(size / 2)).view(-1, size)
        projected = backend.linear(step.embedded, [self.projection]).view(-1, size)
        return backend.rms_norm(projected, self.norm, residual=looked_up).view(len(step.tokens), -1, size)


@dataclass(frozen=True, eq=False)
class LayerEmbedding:
    inputs: LayerInputs
    index: int
    gate: Projection
    output: Projection

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        backend = step.backend
        gated = backend.apply(_gated, backend.linear(x, [self.gate]), step.shared(self.inputs)[:, self.index])
        return backend.linear(gated, [self.output], residual=residual)


def _gated(gate: Tensor, value: Tensor) -> Tensor:
    from torch.nn.functional import gelu

    return gelu(gate, approximate="tanh").mul_(value)
