"""`nybble.quantize`, against ggml's own encoders."""

import numpy as np
import pytest
import torch

import nybble
from nybble import backends, formats
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.search import CpuSearch
from nybble.backends.encoder import has_shared
from nybble.backends.gpu import GpuBackend
from nybble.encoding.rows import check_range, normalized, search_on
from tests.support.vectors import GGML

every_format = pytest.mark.parametrize("format", formats.QUANTIZED, ids=lambda format: format.name)
every_device = pytest.mark.parametrize("device", ["reference", *map(str, backends.available())])
KINDS = [formats.named(name) for name in ("Q1_0", "Q4_K", "Q6_K", "TQ1_0", "NVFP4", "IQ1_S", "IQ2_XXS", "IQ3_S")]
every_kind = pytest.mark.parametrize("format", KINDS, ids=lambda format: format.name)
TRITON = "auto" if torch.cuda.is_available() else GpuBackend(torch.device("cpu"))


def round_trip(weights, format, device, importance=None):
    """Through the file's bytes."""
    w = normalized(np.ones(weights.shape[1]) if importance is None else importance)
    blocks = search_on(device).encode(format, weights, w)
    return formats.decode(format, blocks.reshape(-1, format.block_bytes)).reshape(weights.shape)


@every_device
@every_format
def test_the_error_is_below_ggmls(format, device):
    weights, importance = GGML["input"], GGML["importance"]
    ours = round_trip(weights, format, device, importance)
    theirs = GGML[f"{format.name}.values"].reshape(weights.shape)
    assert (importance * (ours - weights) ** 2).sum() <= (importance * (theirs - weights) ** 2).sum()


@every_kind
def test_the_triton_kernels_do_as_well_as_the_cpus(format):
    weights, importance = GGML["input"][:1, :768], GGML["importance"][:768]
    ours, cpu = (importance * (round_trip(weights, format, on, importance) - weights) ** 2 for on in (TRITON, "cpu"))
    assert ours.sum() == pytest.approx(cpu.sum(), rel=0.002)


@pytest.mark.parametrize("name", ["Q4_K", "MXFP4", "IQ3_XXS"])
def test_more_threads_and_the_generic_instructions_do_as_well(name):
    format, x, w = formats.named(name), np.tile(GGML["input"], (9, 1)).astype(np.float16), np.ones(1024, np.float32)
    best = CpuSearch().encode(format, x, w)
    np.testing.assert_array_equal(CpuSearch(threads=2).encode(format, x, w), best)
    results = [blocks.reshape(-1, format.block_bytes) for blocks in (best, CpuSearch(isa=Isa()).encode(format, x, w))]
    tuned, generic = (np.square(formats.decode(format, blocks).reshape(x.shape) - x).sum() for blocks in results)
    assert generic == pytest.approx(tuned, rel=0.002)  # without a fused multiply, near ties may go the other way


@every_device
@every_kind
def test_single_groups_are_approximated_as_whole_rows_are_encoded(format, device):
    where, size = backends.resolve(device).device, format.group_size
    x, w = torch.tensor(GGML["input"][:, :256], device=where), torch.tensor(GGML["importance"][:256], device=where)
    halves = torch.tensor([2.0**-9, 2.0**-8], device=where).expand(len(x), 2) if has_shared(format) else None
    search = search_on(device)
    blocks = search.encode(format, x, w, None if halves is None else halves[:, None])
    whole = formats.decode(format, blocks.reshape(-1, format.block_bytes)).reshape(x.shape)
    last = torch.as_tensor(search.approximate(format, x[:, -size:], w[-size:], halves))
    np.testing.assert_allclose(last.cpu(), whole[:, -size:], rtol=1e-6)


def stored_as(tensor, name):
    narrow = tensor.to(getattr(torch, formats.named(name).code.dtype))
    return (narrow.view(torch.int16) if name == "BF16" else narrow).numpy(), narrow


@every_device
@pytest.mark.parametrize("source", ["F32", "F16", "BF16"])
def test_every_float_type_is_read_and_written(device, source):
    x, tensor = stored_as(torch.tensor(GGML["input"][:3, :160]), source)
    search, w, q8_0 = search_on(device), np.ones(160, np.float32), formats.named("Q8_0")
    np.testing.assert_array_equal(search.encode(q8_0, x, w), search.encode(q8_0, tensor.float().numpy(), w))
    for target in formats.FLOATS:
        expected = stored_as(tensor[:, :37], target.name)[0]
        assert search.encode(target, x[:, :37], w[:37]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("source", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 1e5, -1e5])
@pytest.mark.parametrize("others", [-6e4, 6e4])
def test_weights_out_of_range_are_found_in_every_float_type(source, value, others):
    check_range("w", stored_as(torch.tensor([others, 0, -0.0]), source)[0], formats.named("Q8_0"), ValueError)
    with pytest.raises(ValueError, match="too large" if abs(value) == 1e5 and source != "F16" else "NaN or infinite"):
        check_range("w", stored_as(torch.tensor([others, value]), source)[0], formats.named("Q8_0"), ValueError)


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
