import pytest
import torch

from nybble import QTensor, ops
from nybble.backends.records import Norm, Projection, Routing
from tests.support.kernels import (
    BOUNDS,
    REFERENCE,
    assert_matches_reference,
    error,
    moved,
    randn,
    random_bytes,
    random_matrix,
)

EXPERTS, TOP = 6, 2
each_regime = pytest.mark.parametrize("tokens", [1, 19, 150])


def stack(format, seed=0):
    return Projection(random_matrix(format, EXPERTS, 37, 256, seed=seed), randn(EXPERTS, 37), 1 + randn(EXPERTS) / 4)


def routing(tokens):
    return Routing(randn(tokens, EXPERTS - 1).topk(TOP).indices.int())  # the last expert stays empty


@each_regime
@pytest.mark.parametrize("format", ["Q4_K", "MXFP4", "IQ2_XS", "F16"])
def test_each_visit_has_its_own_input(backend, format, tokens):
    assert_matches_reference(backend, "linear", randn(tokens, TOP, 256), [stack(format)], routing=routing(tokens))


@each_regime
def test_glu_of_a_shared_input(backend, tokens):
    x, norm = randn(tokens, 256), Norm(1 + randn(256) / 2, 1e-5)
    assert_matches_reference(backend, "glu", x, stack("Q4_K"), stack("Q6_K", 1), norm=norm, routing=routing(tokens))


@each_regime
def test_all_tokens_on_one_expert_and_ids_out_of_range(backend, tokens):
    ids = torch.tensor([[3, EXPERTS], [3, -1], [3, 2**31 - 1]], dtype=torch.int32).repeat(tokens, 1)[:tokens]
    assert_matches_reference(backend, "linear", randn(tokens, TOP, 256), [stack("Q4_K")], routing=Routing(ids))


@pytest.mark.parametrize("experts", [5, 128])
def test_route_and_combine(exact, experts):
    logits = randn(7, experts).round(decimals=1)  # with ties
    actual, expected = exact.route(moved(logits, exact), 4), REFERENCE.route(logits, 4)
    assert torch.equal(actual.ids.cpu(), expected.ids)
    assert error(actual.weights, expected.weights) < BOUNDS["f32"]
    assert_matches_reference(exact, "combine", randn(7, 4, 100), expected.weights, residual=randn(7, 100))


def test_public_experts(backend):
    w = QTensor.from_bytes(random_bytes("Q8_0", (EXPERTS, 37, 96)), "Q8_0", (EXPERTS, 37, 96), backend)
    x, ids = randn(5, 96).to(backend.device), routing(5).ids.long().to(backend.device)
    assert error(ops.experts(x, w, ids), torch.einsum("tk,tenk->ten", x, w.dequantize()[ids])) < BOUNDS["fast"]
    assert ops.experts(x[:0], w, ids[:0]).shape == (0, TOP, 37)


def test_a_greedy_pick_takes_the_first_largest_and_notices_nan(backend):
    logits = randn(4, 20_001) - 9
    logits[0, [20_000, 8200, 9]], logits[1, -1], logits[2, 77], logits[3] = 5, 1, -torch.nan, -torch.inf
    logits, peaks, indices = moved((logits, torch.zeros(4), torch.zeros(4, dtype=torch.int64)), backend)
    backend.pick(logits, logits.new_zeros(4, 5), peaks, indices, "greedy")
    assert indices[[0, 1, 3]].tolist() == [9, 20_000, 0]
    assert 0 <= indices[2] <= 20_000
    assert peaks.tolist() == pytest.approx([5, 1, torch.nan, -torch.inf], nan_ok=True)
