"""The resident copy, and the activations that meet it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nybble import backends, formats
from nybble.backends.cpu import weights
from nybble.backends.records import Projection, Routing
from tests.support.kernels import REFERENCE, error, moved, randn, random_bytes, random_matrix

CPU = backends.resolve("cpu")


@pytest.mark.parametrize(("format", "columns"), [("MXFP4", 96), ("TQ1_0", 256), ("F32", 100)])
def test_bytes_of_any_alignment_are_stored_in_pieces_and_not_kept(format, columns, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 1)
    format, shape = formats.named(format), (2, 37, columns)
    raw = random_bytes(format, shape)
    shard = np.append(np.uint8(0), raw)
    matrix = CPU.store(np.broadcast_to(shard[1:].reshape(raw.shape), raw.shape), format, shape)  # read-only
    shard[:] = 0
    assert np.array_equal(CPU.fetch(matrix), raw)
    assert torch.equal(CPU.dequantize(matrix), REFERENCE.dequantize(REFERENCE.store(raw, format, shape)))


def test_some_rows_of_an_expert():
    matrix = moved(random_matrix("Q8_0", 3, 100, 96), CPU)
    assert torch.equal(CPU.dequantize_rows(matrix, 2, range(64, 99), torch.float32), CPU.dequantize(matrix)[2, 64:99])


def test_offsets_past_four_gibibytes():
    """Only the last panel of the memory is ever touched."""
    small, x = moved(random_matrix("Q8_0", 16, 4096), CPU), randn(1, 4096)
    panels = 2**32 // small.nbytes + 2
    memory = torch.empty(panels, small.nbytes, dtype=torch.uint8)
    memory[-1] = small.streams[0].flatten()
    tall = replace(small, shape=(16 * panels, 4096), streams=(memory[None],))
    stack = replace(small, shape=(panels, 16, 4096), streams=(memory[:, None],))
    last_row, last_expert = torch.tensor([16 * panels - 1]).int(), Routing(torch.tensor([[panels - 1]]).int())
    assert torch.equal(CPU.embedding(last_row, tall), CPU.dequantize(small)[-1:])
    assert torch.equal(CPU.linear(x, [Projection(stack)], routing=last_expert)[0], CPU.linear(x, [Projection(small)]))


@pytest.mark.parametrize("outlier", [1, 40, 10_000])
@pytest.mark.parametrize("format", ["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "Q6_K", "IQ4_XS", "IQ2_XXS", "IQ3_XXS"])
def test_activations_are_no_coarser_than_ggmls(format, outlier):
    """ggml rounds a block of activations to int8 under one scale."""
    x, parts = randn(64, 1024), [Projection(random_matrix(format, 64, 1024))]
    x[:, 77] *= outlier
    groups = x.view(-1, formats.named(format).block_size)
    scales = groups.abs().amax(1, keepdim=True) / 127
    exact, ggml = (REFERENCE.linear(y, parts) for y in (x, ((groups / scales).round() * scales).view(x.shape)))
    assert error(CPU.linear(x, moved(parts, CPU)), exact) <= 1.001 * error(ggml, exact)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("format", ["F32", "F16", "BF16"])
def test_float_weights_are_about_as_exact_as_float16_activations(format, size):
    x, parts = size * randn(9, 1000), [Projection(random_matrix(format, 64, 1000))]
    assert error(CPU.linear(x, moved(parts, CPU)), REFERENCE.linear(x, parts)) < 1e-7


@pytest.mark.parametrize("weight", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_row_alone(weight):
    dense = randn(20, 300)
    dense[3, 290] = weight
    matrix = CPU.store(dense.numpy().view(np.uint8), formats.named("F32"), (20, 300))
    assert torch.equal(
        CPU.linear(randn(6, 300), [Projection(matrix)]).isfinite(), (torch.arange(20) != 3).expand(6, 20)
    )
