"""`nybble.quantize`, against ggml's own encoders."""

import numpy as np
import pytest
import torch

import nybble
from nybble import backends, formats
from nybble.encoding.tensors import encode_rows
from tests.support.vectors import GGML

every_format = pytest.mark.parametrize("format", formats.QUANTIZED, ids=lambda format: format.name)
every_device = pytest.mark.parametrize("device", ["reference", *map(str, backends.available())])


def round_trip(weights, format, device, importance=None):
    """Through the file's bytes."""
    importance = None if importance is None else torch.tensor(importance)
    blocks = encode_rows(backends.resolve(device), "tensor", torch.tensor(weights), format, importance)
    return formats.decode(format, blocks.reshape(-1, format.block_bytes)).reshape(weights.shape)


@every_device
@every_format
def test_the_error_is_below_ggmls(format, device):
    weights, importance = GGML["input"], GGML["importance"]
    ours = round_trip(weights, format, device, importance)
    theirs = GGML[f"{format.name}.values"].reshape(weights.shape)
    assert (importance * (ours - weights) ** 2).sum() <= (importance * (theirs - weights) ** 2).sum()


@every_format
def test_a_row_does_not_depend_on_its_neighbours(format):
    weights = GGML["input"][:3, : 3 * format.block_size]
    alone = [round_trip(row[None], format, "cpu")[0] for row in weights]
    np.testing.assert_array_equal(round_trip(weights, format, "cpu"), alone)


@every_device
@every_format
@pytest.mark.parametrize("importance", [0, 1])
def test_zero_tiny_and_constant_blocks(format, device, importance):
    values = np.float32([0, -0.0, 1e-11, 1e-30, 1e-42, 0.25, -0.25, 60000])
    decoded = round_trip(values.repeat(256).reshape(-1, 256), format, device, np.full(256, importance, np.float32))
    assert np.isfinite(decoded).all() and np.abs(decoded[:5]).max() < 1e-10
    np.testing.assert_allclose(decoded[5:7], np.broadcast_to([[0.25], [-0.25]], (2, 256)), rtol=0.04)


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0", "Q2_0", "Q1_0", "MXFP4"])
def test_weights_that_were_trained_for_a_format_are_kept_exactly(name):
    codes = {"Q1_0": [-1, 1], "MXFP4": [-12, -3, 0, 1, 2, 4, 6, 8]}.get(name, [-1, 0, 1])
    weights = np.random.default_rng(0).choice(np.float32(codes), (4, 256)) / 64
    np.testing.assert_array_equal(round_trip(weights, formats.named(name), "cpu"), weights)


def test_codes_that_ggml_cannot_multiply_are_avoided():
    def codes(name):
        data = np.frombuffer(nybble.quantize(GGML["input"], name).to_bytes(), np.uint8)
        return formats.unpack(formats.named(name), data.reshape(-1, formats.named(name).block_bytes))["q"]

    assert (codes("Q8_0").min(), codes("TQ2_0").max()) == (1, 2)  # stored numbers, for -127 and 1


def test_each_expert_has_its_own_importance():
    weights = torch.tensor(GGML["input"]).view(2, 8, 1024).bfloat16().requires_grad_()
    importance = torch.tensor(GGML["importance"])
    importance = torch.stack([importance, importance.flip(0) * 1e30])
    stack = nybble.quantize(weights, "q4_k", importance)
    assert (stack.format.name, stack.shape) == ("Q4_K", weights.shape)
    apart = [nybble.quantize(*pair).to_bytes() for pair in zip(weights, ["Q4_K"] * 2, importance, strict=True)]
    assert stack.to_bytes() == b"".join(apart)
    assert apart[1] != nybble.quantize(weights[1], "Q4_K", importance[0]).to_bytes()


@pytest.mark.parametrize(("name", "dtype"), [("F32", torch.float32), ("F16", torch.half), ("BF16", torch.bfloat16)])
def test_floats_are_rounded(name, dtype):
    weights = torch.tensor(GGML["input"][0, :100])
    assert torch.equal(nybble.quantize(weights, name).dequantize(), weights.to(dtype).float())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((torch.ones(2, 100), "Q4_K"), "rows of 100 .* 256"),
        ((torch.ones(32), "Q9"), "unknown format"),
        ((torch.ones(32), "I8"), "does not hold weights"),
        ((torch.ones(32, dtype=torch.int32), "Q8_0"), "floating-point"),
        ((torch.ones(0, 32), "Q8_0"), r"shape \(0, 32\)"),
        ((torch.ones(32).index_fill(0, torch.tensor(5), torch.nan), "Q8_0"), "NaN"),
        ((torch.full([32], -torch.inf), "BF16"), "infinite"),
        ((torch.full([32], 1e5), "F16"), "too large for F16"),
        ((torch.ones(2, 32), "Q8_0", torch.ones(2, 32)), "importance has the shape"),
        ((torch.ones(32), "Q8_0", -torch.ones(32)), "not negative"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(nybble.InputError, match=cause):
        nybble.quantize(*arguments)
