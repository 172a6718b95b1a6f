import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from nybble import QTensor, formats, ops
from nybble.backends import expanded
from nybble.backends.reference.linear import activate
from nybble.ops import registered
from tests.support.kernels import BOUNDS, error, gpu, randn, random_bytes

IDS = torch.tensor([[0, 3], [3, 3], [-1, 1], [4, 0], [1, 0]])  # expert 2 is idle, and two ids are out of range


def weights(format, *shape, device, seed=0):
    return QTensor.from_bytes(random_bytes(format, shape, seed), format, shape, device)


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return torch.autograd.grad(y, inputs, randn(*y.shape, seed=7).to(y))


def dense_experts(x, w, ids):
    chosen = F.pad(w.dequantize(), (0, 0, 0, 0, 0, 1))[ids]  # -1 and 4 pick the zeros
    return (chosen @ x.view(len(x), -1, x.shape[-1], 1))[..., 0]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(expanded, "CPU_BYTES", 1)
    monkeypatch.setattr(expanded, "GPU_BYTES", 1)


@pytest.mark.parametrize("format", formats.WEIGHTS, ids=lambda format: format.name)
def test_the_input_gradient_of_every_format(device, format, small_chunks):
    w, y = weights(format, 150, 256, device=device), randn(3, 150)
    expected = y @ w.to("reference").dequantize()
    for precision in ("fast", "f32"):
        x = registered.linear_transposed_op(y.to(device), [*w.matrix.streams], w.signature, None, precision)
        assert error(x, expected) < BOUNDS[precision]


@pytest.mark.parametrize("tokens", [0, 3, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear(device, dtype, tokens, small_chunks):
    w = weights("Q8_0", 150, 96, device=device)
    x, bias = randn(2, tokens, 96).to(device, dtype), randn(150).to(device)
    expected = gradients(lambda x, bias: F.linear(x, w.dequantize(), bias), x.float(), bias)
    actual = gradients(lambda x, bias: ops.linear(x, w, bias), x, bias)
    assert [gradient.dtype for gradient in actual] == [dtype, torch.float32]
    assert max(map(error, actual, expected)) < BOUNDS["bf16"]
    assert error(ops.linear(x, w, bias), F.linear(x.float(), w.dequantize(), bias)) < BOUNDS["fast"]


@pytest.mark.parametrize("shape", [(5, 96), (5, 2, 96)])
@pytest.mark.parametrize("activation", ["silu", "gelu", "clamped"])
def test_experts_and_glu(device, shape, activation, small_chunks):
    gate, up = weights("Q8_0", 4, 70, 96, device=device), weights("Q4_0", 4, 70, 96, device=device, seed=1)
    x, ids = randn(*shape).to(device), IDS.to(device)
    pairs = [
        (lambda x: ops.experts(x, gate, ids, precision="f32"), lambda x: dense_experts(x, gate, ids)),
        (
            lambda x: ops.glu(x, gate, up, activation, ids=ids, precision="f32"),
            lambda x: activate(dense_experts(x, gate, ids), dense_experts(x, up, ids), activation),
        ),
    ]
    for packed, dense in pairs:
        assert error(*gradients(packed, x), *gradients(dense, x)) < BOUNDS["f32"]


@pytest.mark.parametrize("shape", [(300, 96), (2, 150, 96)])
def test_many_tokens_on_a_gpu_take_a_prepared_expansion_that_goes_with_the_weight(shape):
    w = weights("Q8_0", 20, 96, device=(backend := gpu()))
    x, bias, dense = randn(*shape).to(w.device, backend.target.narrow), randn(20).to(w.device), w.dequantize()
    for _ in range(2):
        assert error(ops.linear(x, w, bias), F.linear(x.float(), dense, bias)) < BOUNDS["bf16"]
    actual = gradients(lambda x, bias: ops.linear(x, w, bias).mul_(2), x, bias)  # noqa: F821 (deleted later)
    expected = gradients(lambda x, bias: F.linear(x, dense, bias) * 2, x.float(), bias)
    assert max(map(error, actual, expected)) < BOUNDS["bf16"]
    prepared = registered.backend_for(w.signature, "fast")._expansions
    assert w.matrix in prepared
    stream = weakref.ref(w.matrix.streams[0])
    del w
    gc.collect()
    assert stream() is None


def test_results_can_be_changed_in_place(device):
    w, stack = weights("Q8_0", 20, 96, device=device), weights("Q8_0", 4, 20, 96, device=device)
    x = randn(5, 96).to(device)
    for product in (lambda x: ops.linear(x[None], w), lambda x: ops.experts(x, stack, IDS.to(device))):
        assert torch.equal(*gradients(lambda x: product(x).relu_(), x), *gradients(lambda x: product(x).relu(), x))  # noqa: B023


def test_second_derivatives(device):
    w, x = weights("Q8_0", 20, 96, device=device), randn(3, 96).to(device)

    def slope(function):
        return lambda x: torch.autograd.grad(function(x).square().sum(), x, create_graph=True)[0]

    (actual,) = gradients(slope(lambda x: ops.glu(x, w, w, precision="f32")), x)
    (expected,) = gradients(slope(lambda x: activate(*[x @ w.dequantize().T] * 2, "silu")), x)
    assert error(actual, expected) < BOUNDS["f32"]


def test_the_backward_pass_asks_for_a_chunk_at_a_time_and_keeps_none(device, small_chunks, monkeypatch):
    w, x = weights("Q8_0", 150, 96, device=device), randn(2, 96).to(device).requires_grad_()
    saved, chunks, expand = [], [], type(w.backend).dequantize_rows

    def watched(*arguments):
        chunk = expand(*arguments)
        chunks.append((len(chunk), weakref.ref(chunk)))
        return chunk

    monkeypatch.setattr(type(w.backend), "dequantize_rows", watched)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = ops.linear(x, w)
    y.sum().backward(retain_graph=True)
    assert not saved
    assert [(rows, chunk()) for rows, chunk in chunks] == [(64, None), (64, None), (22, None)]


def test_single_tokens_give_the_bits_of_a_batch_on_any_thread_and_let_go_of_the_weight():
    w, x, bias = weights("Q8_0", 150, 96, device="cpu"), randn(200, 96), randn(150)
    with torch.inference_mode():
        assert torch.equal(ops.linear(x[0], w, bias), ops.linear(x, w, bias)[0])
    assert torch.equal(ops.linear(x[1], w, precision="f32"), ops.linear(x, w, precision="f32")[1])
    with ThreadPoolExecutor(3) as pool:
        for each in (map, pool.map):
            assert torch.equal(torch.stack(list(each(partial(ops.linear, w=w), x))), ops.linear(x, w))
    stream = weakref.ref(w.matrix.streams[0])
    del w
    gc.collect()
    assert stream() is None


def test_opcheck(device):
    w, stack = weights("Q8_0", 20, 96, device=device), weights("Q8_0", 4, 20, 96, device=device)
    x, y, bias = (randn(*shape).to(device).requires_grad_() for shape in ((5, 96), (5, 20), (20,)))
    ids, flat, stacked = IDS.int().to(device), *(([*it.matrix.streams], it.signature) for it in (w, stack))
    for operator, arguments in [
        (torch.ops.nybble.linear, (x, *flat, bias, None, "f32")),
        (torch.ops.nybble.linear, (x, *stacked, None, ids, "f32")),
        (torch.ops.nybble.linear_transposed, (y, *flat, None, "f32")),
        (torch.ops.nybble.glu, (x, *flat, *flat, "silu", None, "f32")),
        (torch.ops.nybble.embedding, (ids[:, 0], *flat)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_compiles_into_one_graph(device):
    w, stack = weights("Q8_0", 96, 96, device=device), weights("Q8_0", 4, 96, 96, device=device)

    def network(x):
        x = ops.glu(ops.linear(x + ops.embedding(x.argmax(-1), w), w, x[0]), w, w)
        ids, shares = ops.route(x[:, :4], 2)
        return ops.hadamard((ops.experts(x, stack, ids) * shares[..., None]).sum(1), 32)

    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        x = randn(tokens, 96).to(device)
        assert error(*gradients(compiled, x), *gradients(network, x)) < BOUNDS["f32"]


def test_autocast_narrows_the_result_and_not_the_gradient(device):
    w, x = weights("Q8_0", 20, 96, device=device), randn(3, 96).to(device)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert ops.linear(x, w).dtype == ops.glu(x, w, w).dtype == torch.bfloat16
        (gradient,) = gradients(lambda x: ops.linear(x, w), x)
    assert gradient.dtype == torch.float32
    assert error(gradient, randn(3, 20, seed=7).to(device) @ w.dequantize()) < BOUNDS["bf16"]
