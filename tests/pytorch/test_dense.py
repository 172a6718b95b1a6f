import os
from math import log

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nybble import InputError, QTensor, formats, ops
from tests.support.ggml import ggml
from tests.support.kernels import error, randn, random_bytes


@pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
def test_results_are_ggmls(device):
    x, y, labels, slope = randn(3, 7, 24), randn(2, 4, 5, seed=1), randn(3, 7, 24, seed=2).abs(), torch.tensor([0.3])
    on, long = x.to(device), torch.randperm(10000, generator=torch.Generator().manual_seed(0)).view(2, -1).float()
    pairs = [
        (ops.acc(on, y.to(device), (168, 30, 1), 9), ggml("acc", x, y, 4 * 30, 4 * 168, 0, 4 * 9)),
        (ops.col2im_1d(on[0], 3, 4, 2), ggml("col2im_1d", x[0], 3, 4, 2)),
        (ops.col2im_1d(on[0], 5, 12), ggml("col2im_1d", x[0], 5, 12, 0)),
        (ops.argsort(long.to(device)), ggml("argsort", long, 0, dtype=torch.int32)),
        (ops.argsort(on, descending=True), ggml("argsort", x, 1, dtype=torch.int32)),
        (ops.copy(on * 9, torch.int32), ggml("cast", x * 9, formats.named("I32").id, dtype=torch.int32)),
        (ops.cross_entropy_loss(on, labels.to(device)), ggml("cross_entropy_loss", x, labels)),
        (ops.cross_entropy_loss_back(0.3, on, labels.to(device)), ggml("cross_entropy_loss_back", slope, x, labels)),
    ]
    for ours, theirs in pairs:
        assert_close(ours.cpu().flatten(), theirs)


def test_hadamard_is_sylvesters_matrix(device):
    matrix = torch.ones(1, 1)
    for _ in range(6):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    x = randn(192, 5).T
    assert_close(ops.hadamard(x.to(device), 64).cpu(), (x.reshape(-1, 64) @ matrix / 8).view(5, 192))
    assert ops.hadamard(torch.full((4,), 3e4, dtype=torch.float16, device=device)).tolist() == [6e4, 0, 0, 0]
    assert ops.hadamard(torch.empty(0, 8, device=device)).shape == (0, 8)


def test_copy_between_strided_tensors(device):
    source = (torch.arange(6.0, device=device) - 2.5).view(3, 2).T
    memory = torch.full((6, 2), 9, dtype=torch.int32, device=device)
    ops.copy(source, memory[:, 1])
    assert memory.T.tolist() == [[9] * 6, [-2, 0, 1, -1, 0, 2]]
    floats = ops.copy(memory[:, 1], torch.float16, (2, 3))
    assert (floats.dtype, floats.tolist()) == (torch.float16, [[-2, 0, 1], [-1, 0, 2]])
    ops.copy(floats[0, :2], floats[0, 1:])
    assert floats[0].tolist() == [-2, -2, 0]


def test_copy_of_packed_weights(device):
    raw = random_bytes("Q4_0", (2, 3, 64))
    w = QTensor.from_bytes(raw, "Q4_0", (2, 3, 64), device)
    same = ops.copy(w.permute(1, 0, 2), "Q4_0", (12, 32))
    assert (same.shape, same.to_bytes()) == ((12, 32), raw.transpose(1, 0, 2).tobytes())
    assert_close(ops.copy(w, torch.empty(64, 6, device=device).T), w.dequantize().view(6, 64))
    for source in (w, w.dequantize()):
        other = ops.copy(source, "Q8_0")
        assert (other.format.name, other.device) == ("Q8_0", w.device)
        assert error(other.dequantize(), w.dequantize()) < 1e-4


def test_acc_adds_to_a_view_of_a_copy(device):
    x, y = torch.zeros(4, 2, device=device).T, torch.tensor([[1.0, 2], [3, 4]], device=device, requires_grad=True)
    total = ops.acc(x, y, (5, 1), 1)
    assert total.tolist() == [[0, 1, 2, 0], [0, 0, 3, 4]]
    assert not x.any()
    assert torch.autograd.grad(total.square().sum(), y)[0].tolist() == [[2, 4], [6, 8]]


def test_col2im_completes_a_transposed_convolution(device):
    x, kernel = randn(5, 11), randn(5, 3, 4, seed=1)
    signal = ops.col2im_1d((x.T @ kernel.flatten(1)).to(device), 2, 3, 1)
    assert_close(signal.cpu(), F.conv_transpose1d(x, kernel, stride=2, padding=1))


def test_argsort_is_stable(device):
    x = torch.tensor([[2.0, 1, 2, 1]], device=device)
    assert (ops.argsort(x).tolist(), ops.argsort(x, True).tolist()) == ([[1, 3, 0, 2]], [[0, 2, 1, 3]])


def test_cross_entropy_and_its_gradient(device):
    logits = torch.tensor([[1e4, 1e4, -torch.inf], [0, 0, 0]], device=device, requires_grad=True)
    labels = torch.tensor([[0.25, 0.75, 0], [1, 0, 0]], device=device)
    loss = ops.cross_entropy_loss(logits, labels)
    assert loss.item() == pytest.approx((log(2) + log(3)) / 2)
    assert_close(torch.autograd.grad(3 * loss, logits)[0], ops.cross_entropy_loss_back(3, logits, labels))


def test_bad_arguments_are_named():
    x, w = torch.zeros(4, 6), QTensor.from_bytes(random_bytes("Q8_0", (2, 32)), "Q8_0", (2, 32), "reference")
    calls = {
        "^size is 6": lambda: ops.hadamard(x),
        "^size is 4": lambda: ops.hadamard(x, 4),
        "^x has no axes": lambda: ops.argsort(x.sum()),
        r"^source has shape \(4, 6\).*\(3, 6\)": lambda: ops.copy(x, x[1:]),
        "^target is a QTensor": lambda: ops.copy(x, w),
        "^rows of 6 weights": lambda: ops.copy(x, "Q8_0"),
        "^axes are": lambda: w.permute(1, 0),
        "reach element 24, but x has 24": lambda: ops.acc(x, x, (6, 1), 1),
        "overlap itself": lambda: ops.acc(x, x, (5, 1)),
        "y needs 2 strides": lambda: ops.acc(x, x, (6,)),
        "^columns has shape": lambda: ops.col2im_1d(x, 1, 4),
        "^padding is 3": lambda: ops.col2im_1d(x, 1, 2, 3),
        "^labels has shape": lambda: ops.cross_entropy_loss(x, x[0]),
        "^labels is torch.int64": lambda: ops.cross_entropy_loss(x, x.long()),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
