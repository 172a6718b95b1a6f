from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import cases
from nybble import InputError, QTensor, formats, ops
from nybble.backends.records import Norm, Projection
from tests.support.kernels import (
    BOUNDS,
    assert_matches_reference,
    error,
    moved,
    randn,
    random_bytes,
    random_matrix,
)

each_regime = pytest.mark.parametrize("tokens", [1, 19, 300])


def projection(format, rows, columns, seed=0):
    return Projection(random_matrix(format, rows, columns, seed=seed), randn(rows, seed=seed), torch.tensor([1.5]))


def norm(columns):
    return Norm(1 + randn(columns, seed=9) / 2, 1e-5)


def constant_rows(format, backend, **values):
    """[3, 256] with each field set to one value."""
    format = formats.named(format)
    values |= {name: np.float16(values[name]).view(np.uint16) for name in "dm" if name in values}
    fields = {
        name: np.full((768 // format.block_size, len(bits)), values[name]) for name, bits in format.fields.items()
    }
    return QTensor.from_bytes(formats.pack(format, fields), format, (3, 256), backend)


@pytest.mark.parametrize("case", cases.checked(), ids=str)
def test_case_table(backend, case):
    matrix = random_matrix(case.format, case.rows, case.columns)
    assert_matches_reference(backend, "linear", randn(case.tokens, case.columns), [Projection(matrix)])


@each_regime
@pytest.mark.parametrize("precision", BOUNDS)
def test_precision_bounds_the_error(backend, precision, tokens):
    x, projections = randn(tokens, 768), [Projection(random_matrix("Q6_K", 37, 768))]
    assert_matches_reference(replace(backend, precision=precision), "linear", x, projections)


@each_regime
def test_fused_projections_of_mixed_formats(backend, tokens):
    projections = [projection("Q4_K", 70, 512), Projection(random_matrix("F16", 9, 512)), projection("Q6_K", 33, 512)]
    residual = randn(tokens, 112, seed=1) / 4
    assert_matches_reference(backend, "linear", randn(tokens, 512) * 30, projections, norm=norm(512), residual=residual)


@each_regime
@pytest.mark.parametrize(
    ("gate", "up", "activation"), [("Q4_K", "Q4_K", "silu"), ("IQ4_XS", "Q5_0", "gelu"), ("MXFP4", "F32", "clamped")]
)
def test_glu(backend, gate, up, activation, tokens):
    gate, up = projection(gate, 93, 256), projection(up, 93, 256, seed=1)
    loud = Norm(norm(256).weight * 10, 1e-5)  # reaches the clamp
    assert_matches_reference(backend, "glu", randn(tokens, 256), gate, up, activation, norm=loud)


@each_regime
def test_float_rows_of_any_length(exact, tokens):
    projections = [projection("F32", 7, 100), projection("BF16", 18, 100)]
    assert_matches_reference(exact, "linear", randn(tokens, 100), projections, norm=norm(100))


@each_regime
def test_activations_past_the_range_of_float16(backend, tokens):
    x = torch.full((tokens, 256), 1e5, device=backend.device)
    ones = constant_rows("Q8_0", backend, d=1, q=129)
    assert error(ops.linear(x, ones), torch.full((tokens, 3), 2.56e7)) < BOUNDS["bf16"]
    normed = backend.rms_norm(x, Norm(torch.ones(256, device=backend.device), 1e-5))
    assert error(normed, torch.ones(tokens, 256)) < BOUNDS["f32"]


@each_regime
@pytest.mark.parametrize(("format", "m"), [("Q4_1", -1), ("Q4_K", 1)])
def test_sums_of_activations_past_the_range_of_float16(backend, format, m, tokens):
    minus_ones = constant_rows(format, backend, d=1, m=m, q=0, s=1, t=1)
    y = ops.linear(torch.full((tokens, 256), 3000.0, device=backend.device), minus_ones)
    assert error(y, torch.full((tokens, 3), -768_000.0)) < BOUNDS["bf16"]


@each_regime
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_activation_spoils_its_token_alone(backend, poison, tokens):
    x = randn(tokens, 576)
    x[-1, 77] = poison
    y = backend.linear(*moved((x, [Projection(random_matrix("Q5_0", 37, 576))]), backend))
    assert y[:-1].isfinite().all()
    assert not y[-1].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_public_operations_keep_shape_and_dtype(backend, dtype):
    w = QTensor.from_bytes(random_bytes("Q4_0", (37, 96)), "Q4_0", (37, 96), backend)
    x, bias = randn(96, 2, 3).to(backend.device, dtype).permute(2, 1, 0), randn(37).to(backend.device, dtype)
    expected = x.double() @ w.dequantize().double().T
    assert ops.linear(x, w, bias).dtype == ops.glu(x, w, w).dtype == dtype
    assert error(ops.linear(x, w, bias), expected + bias) < BOUNDS["fast"]
    assert error(ops.linear(x[0, 0], w), expected[0, 0]) < BOUNDS["fast"]
    assert error(ops.glu(x, w, w), torch.nn.functional.silu(expected) * expected) < BOUNDS["fast"]
    assert ops.linear(x[:0], w).shape == ops.glu(x[:0], w, w).shape == (0, 2, 37)
    assert ops.linear(x, w[:0]).shape == (3, 2, 0)


def test_deterministic_results_do_not_depend_on_the_other_tokens(deterministic):
    backend = deterministic
    x, parts = moved((randn(300, 768), [projection("Q4_K", 37, 768), projection("F32", 5, 768)]), backend)
    together = backend.linear(x, parts, norm=moved(norm(768), backend))
    for some in (slice(0, 1), slice(7, 12), slice(250, 300)):
        assert torch.equal(backend.linear(x[some], parts, norm=moved(norm(768), backend)), together[some])


def test_rms_norm(exact):
    assert_matches_reference(exact, "rms_norm", randn(5, 100), norm(100), residual=randn(5, 100, seed=1))


def test_bad_arguments_are_named():
    w = QTensor.from_bytes(random_bytes("Q4_0", (4, 96)), "Q4_0", (4, 96), "reference")
    x, ids = torch.zeros(2, 96), torch.zeros(2, 1, dtype=torch.int64)
    for message, call in {
        r"^x has shape \(2, 64\).* 96": lambda: ops.linear(x[:, :64], w),
        "^x is torch.int32": lambda: ops.linear(x.int(), w),
        "^x is on meta": lambda: ops.linear(x.to("meta"), w),
        "^w is a Tensor": lambda: ops.linear(x, x),
        "^bias has shape": lambda: ops.linear(x, w, x[0]),
        "^precision is 'f16'": lambda: ops.linear(x, w, precision="f16"),
        "^up has shape": lambda: ops.glu(x, w, w[:2]),
        "^activation is 'relu'": lambda: ops.glu(x, w, w, "relu"),
        "^w has shape": lambda: ops.experts(x, w, ids),
        "^ids is torch.float32": lambda: ops.embedding(x, w),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
