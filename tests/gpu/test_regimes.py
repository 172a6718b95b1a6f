from dataclasses import replace

import numpy as np
import pytest
import torch

import nybble
from nybble import formats
from nybble.backends.records import Matrix, Norm, Projection, Routing
from tests.support.kernels import (
    BOUNDS,
    REFERENCE,
    assert_matches_reference,
    error,
    gpu,
    moved,
    needs_card,
    randn,
    random_bytes,
    random_matrix,
)
from tests.support.models import tiny_model


@pytest.mark.parametrize(
    ("tokens", "format", "shape", "regime"),
    [
        (1, "F16", (2048, 2048), "matvec"),
        (2, "F16", (2048, 2048), "matmul"),
        (4, "F32", (128, 2048), "matvec"),
        (4, "Q4_K", (4096, 2048), "matvec"),
        (5, "Q4_K", (64, 256), "matmul"),
        (4096, "Q4_K", (64, 256), "library"),
        (65, "F16", (64, 256), "library"),
        (128, "F32", (64, 256), "matmul"),
        (65, "BF16", (64, 256), "library"),
        (16, "Q4_K", (8, 64, 256), "matvec"),
        (4096, "Q4_K", (8, 64, 256), "matmul"),
    ],
)
def test_the_regime_follows_from_shape_and_format(tokens, format, shape, regime):
    from nybble.backends.gpu.job import Job

    x, out = torch.empty(tokens, shape[-1]), torch.empty(tokens, shape[-2])
    routing = Routing(torch.empty(tokens, 1)) if len(shape) == 3 else None
    job = Job(x, (Projection(random_matrix(format, *shape)),), out, None, None, None, routing)
    backend = gpu()
    vars(backend)["target"] = replace(backend.target, narrow=torch.bfloat16)  # as on any card
    assert backend.choose_regime(job) == regime
    assert gpu(deterministic=True).choose_regime(job) == "matmul"


@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=needs_card)], ids=["tuned", "portable"])
@pytest.mark.parametrize("regime", ["matvec", "matmul", pytest.param("library", marks=needs_card)])
def test_each_regime_can_be_forced(regime, portable):
    backend, x, norm = gpu(regime=regime, portable=portable), randn(9, 1024), Norm(randn(1024), 1e-5)
    gate, up = (Projection(random_matrix(format, 37, 1024), randn(37)) for format in ("Q5_K", "IQ3_XXS"))
    assert_matches_reference(backend, "linear", x, [gate, up], norm=norm, residual=randn(9, 74))
    assert_matches_reference(backend, "glu", x, gate, up)


@pytest.mark.parametrize("tokens", [129, 133, pytest.param(200, marks=needs_card)])
def test_a_short_last_tile_takes_its_own_form(tokens):
    weights, norm = [Projection(random_matrix("Q4_K", 20, 256))], Norm(randn(256), 1e-5)
    assert_matches_reference(gpu(), "linear", randn(tokens, 256), weights, norm=norm, residual=randn(tokens, 20))


@needs_card
@pytest.mark.parametrize("tokens", [64, 100, 400])
def test_matrices_with_rows_to_fill_the_card(tokens):
    weights = Projection(random_matrix("Q4_K", 24_001, 512))
    assert_matches_reference(gpu(), "linear", randn(tokens, 512), [weights], bound=BOUNDS["bf16"])
    assert_matches_reference(gpu(), "glu", randn(tokens, 512), weights, weights)


@needs_card
@pytest.mark.parametrize(("format", "tokens"), [("IQ3_S", 20), ("Q4_K", 100), ("Q4_K", 700)])
def test_visits_are_gathered_for_the_copy_engine(format, tokens):
    ids = randn(tokens, 8).topk(2).indices.int() - 1  # some are out of range
    gate, up = (Projection(random_matrix(format, 7, 70, 768, seed=seed)) for seed in range(2))
    routing, norm = Routing(ids), Norm(randn(768), 1e-5)
    assert_matches_reference(gpu(), "glu", randn(tokens, 768), gate, up, norm=norm, routing=routing)
    assert_matches_reference(gpu(), "linear", randn(tokens, 2, 768), [gate], routing=routing)


@needs_card
@pytest.mark.parametrize("scale", [2.0**-24, 65504.0])
def test_the_least_and_greatest_scales_reach_the_matrix_units(scale):
    blocks = random_bytes("Q6_K", (16, 256))
    blocks[:, -2:] = np.array([scale], np.float16).view(np.uint8)
    weights = [Projection(REFERENCE.store(blocks, formats.named("Q6_K"), (16, 256)))]
    assert_matches_reference(gpu(), "linear", randn(16, 256), weights, bound=BOUNDS["bf16"])


@pytest.mark.parametrize("format", ["F16", "F32"])
@pytest.mark.parametrize("tokens", [5, pytest.param(129, marks=needs_card)])
def test_threads_take_turns_with_the_bytes_of_floats(format, tokens):
    backend, x = gpu(regime="matmul"), randn(tokens, 384)
    gate, up = (Projection(random_matrix(format, 19, 384, seed=seed)) for seed in range(2))
    assert_matches_reference(backend, "linear", x, [gate, up], norm=Norm(randn(384), 1e-5))
    assert_matches_reference(backend, "glu", x, gate, up)


@needs_card
@pytest.mark.parametrize("tokens", [1, 3, 16, 32, 64, 128])
@pytest.mark.parametrize("names", [("IQ1_S", "IQ1_M"), ("Q4_K", "IQ3_S"), ("IQ2_S", "IQ2_S")])
def test_grids_share_their_room_in_shared_memory(names, tokens):
    gate, up = (Projection(random_matrix(name, 200, 1024, seed=seed)) for seed, name in enumerate(names))
    assert_matches_reference(gpu(), "glu", randn(tokens, 1024), gate, up)
    assert_matches_reference(gpu(), "linear", randn(tokens, 1024), [gate, up])


@needs_card
def test_float16_weights_meet_activations_of_any_size():
    backend, (gate, up) = gpu(), (Projection(random_matrix("F16", 70, 1000, seed=seed)) for seed in range(2))
    x = randn(100, 1000) * (sizes := torch.logspace(-20, 20, 100)[:, None])
    x[1], x[2, 5], x[3, 5] = 0, torch.nan, torch.inf
    y, expected = backend.linear(*moved((x, [gate, up]), backend)).cpu(), REFERENCE.linear(x, [gate, up])
    assert not y[1].any() and not y[2:4].isfinite().any()
    assert error((y / sizes)[4:], (expected / sizes)[4:]) < BOUNDS["bf16"]
    gate = gate._replace(bias=randn(70))
    assert_matches_reference(backend, "glu", randn(100, 1000), gate, up, norm=Norm(randn(1000), 1e-5))


@needs_card
def test_the_library_works_through_weights_larger_than_its_scratch(monkeypatch):
    monkeypatch.setattr("nybble.backends.expanded.GPU_BYTES", 1)
    assert_matches_reference(gpu(), "linear", randn(4096, 256), [Projection(random_matrix("Q4_K", 601, 256))])


@needs_card
def test_each_precision_is_told_apart():
    x, projections = randn(64, 1024), [Projection(random_matrix("Q4_K", 64, 1024))]
    expected = REFERENCE.linear(x, projections)
    errors = {name: error(gpu(precision=name).linear(*moved((x, projections), gpu())), expected) for name in BOUNDS}
    assert errors["f32"] < BOUNDS["f32"] < errors["tf32"] < BOUNDS["tf32"] < errors["bf16"] < BOUNDS["bf16"]


@needs_card
@pytest.mark.parametrize("tokens", [8191, 8192])
def test_more_visits_than_a_grid_has_layers(tokens):
    routing, stack = Routing(randn(tokens, 16).topk(8).indices.int()), Projection(random_matrix("Q8_0", 16, 8, 96))
    assert_matches_reference(gpu(), "linear", randn(tokens, 96), [stack], routing=routing)


def test_a_whole_model_runs_on_the_portable_path(tmp_path, monkeypatch):
    """As on an Intel GPU: no vendor instruction, dependent launch or graph."""
    path, tokens = tiny_model(tmp_path / "m.gguf", "llama"), [3, 9, 27, 81, 243]
    backend = gpu(portable=True, precision="f32")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    llm, reference = (nybble.load(path, device, kv_type="f32") for device in (backend, "reference"))
    assert llm.backend.target.ptx == 0
    assert error(llm.logits(tokens), reference.logits(tokens)) < 1e-6
    greedy = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    assert llm.generate(tokens, **greedy).tokens == reference.generate(tokens, **greedy).tokens


def zeros_but_for(backend, shape, rows):
    """A Q8_0 matrix that is too large to come from the host, and the values of those rows."""
    from nybble.backends.gpu.weights import empty_streams

    format, some = formats.named("Q8_0"), random_matrix("Q8_0", len(rows), shape[-1])
    streams = empty_streams(format, shape[:-1], shape[-1], backend.device)
    for stream, part in zip(streams, moved(some, backend).streams, strict=True):
        stream.zero_().flatten(0, -2)[rows] = part
    return Matrix(format, shape, streams), REFERENCE.dequantize(some).to(backend.device)


@needs_card
def test_rows_past_two_to_the_31_elements():
    backend, rows = gpu(), [0, 174_763, 255_999]
    matrix, values = zeros_but_for(backend, (256_000, 12_288), rows)
    assert torch.equal(backend.embedding(torch.tensor(rows, dtype=torch.int32).cuda(), matrix), values)
    assert torch.equal(backend.dequantize(matrix, torch.bfloat16)[rows], values.bfloat16())
    for tokens in (1, 16, 512):
        x = randn(tokens, 12_288).cuda()
        y = backend.linear(x, [Projection(matrix)])
        assert error(y[:, rows], x @ values.T) < BOUNDS["fast"]
        assert y.count_nonzero() == 3 * tokens


@needs_card
@pytest.mark.parametrize("tokens", [1, 100])
def test_experts_past_four_gibibytes(tokens):
    backend, x = gpu(), randn(tokens, 8192).cuda()
    stack, values = zeros_but_for(backend, (72, 8192, 8192), [72 * 8192 - 2, 72 * 8192 - 1])
    y = backend.linear(x, [Projection(stack)], routing=Routing(torch.full((tokens, 1), 71, dtype=torch.int32).cuda()))
    assert error(y[:, 0, -2:], x @ values.T) < BOUNDS["fast"]


@needs_card
@pytest.mark.parametrize("tokens", [16, 64, 256])
def test_weights_that_decode_quicker_than_they_multiply(tokens):
    backend, weights = gpu(), Projection(random_matrix("Q4_0", 4096, 2048))
    assert_matches_reference(backend, "linear", randn(tokens, 2048), [weights], bound=BOUNDS["bf16"])
    assert_matches_reference(backend, "glu", randn(tokens, 2048), weights, weights, bound=BOUNDS["fast"])


@needs_card
@pytest.mark.parametrize("tokens", [400, 2000])
def test_many_tokens_for_each_expert(tokens):
    x, ids = randn(tokens, 768), (randn(tokens, 17) + randn(17)).topk(2).indices.int()
    stack = [Projection(random_matrix("Q4_K", 17, 1100, 768))]
    ids[::7, 1] = 17
    assert_matches_reference(gpu(), "linear", x, stack, routing=Routing(ids), bound=BOUNDS["bf16"])
    assert_matches_reference(gpu(), "glu", randn(tokens, 2, 768), *stack * 2, routing=Routing(ids))


@needs_card
def test_compiling_a_step_launches_nothing_and_leaves_nothing_to_compile(monkeypatch):
    import triton

    backend, weights = gpu(), [Projection(random_matrix("Q5_1", 41, 352))]
    on_card, logits = moved(weights, backend), randn(1, 500).cuda()
    peaks, picked = torch.zeros(1).cuda(), torch.full((1,), -1).cuda()

    def step():
        backend.pick(logits, torch.zeros(1, 5).cuda(), peaks, picked, "greedy")
        return [backend.linear(randn(tokens, 352).cuda(), on_card) for tokens in (1, 20)][-1]

    backend.compile(step)
    assert picked.item() == -1
    monkeypatch.setattr(triton.JITFunction, "_do_compile", None)
    assert error(step(), REFERENCE.linear(randn(20, 352), weights)) < BOUNDS["bf16"]
    assert picked.item() == logits.argmax()
