import copy

import pytest
import torch

from nybble import InputError, QTensor, formats, ops
from tests.support.kernels import REFERENCE, moved, random_bytes, random_matrix
from tests.support.vectors import GGML


@pytest.mark.parametrize("format", formats.QUANTIZED, ids=lambda format: format.name)
def test_holds_ggmls_blocks_exactly_and_compactly(backend, format):
    raw, values = GGML[format.name], torch.from_numpy(GGML[f"{format.name}.values"])
    w = QTensor.from_bytes(raw, format.name, (16, 1024), backend)
    assert torch.equal(w.dequantize().cpu(), values)
    assert torch.equal(w.to("reference").dequantize(), values)
    assert w.to_bytes() == raw.tobytes()
    two_bits = 16 * formats.named("TQ2_0").row_bytes(1024)
    assert w.nbytes <= (two_bits if format.base3_bytes else 1.08 * raw.nbytes)


@pytest.mark.parametrize("format", formats.WEIGHTS, ids=lambda format: format.name)
def test_embedding_gives_rows_and_zeros_out_of_range(backend, format):
    matrix = random_matrix(format, 21, 100 if format.block_size == 1 else 3 * format.block_size)
    ids = torch.tensor([20, 0, 21, 7, -1, 7, 2**31 - 1], dtype=torch.int32)
    expected = REFERENCE.dequantize(matrix)[[20, 0, 0, 7, 0, 7, 0]] * torch.tensor([2, 2, 0, 2, 0, 2, 0])[:, None]
    assert torch.equal(backend.embedding(*moved((ids, matrix), backend), scale=2.0).cpu(), expected)


@pytest.mark.parametrize("format", ["MXFP4", "NVFP4"])
def test_every_small_float_scale_decodes_as_the_reference(backend, format):
    format = formats.named(format)
    raw = random_bytes(format, (256, format.block_size))
    raw[:, 0] = range(256)
    w = QTensor.from_bytes(raw, format, (256, format.block_size), backend)
    assert torch.equal(w.dequantize().cpu(), w.to("reference").dequantize())


@pytest.mark.parametrize("format", ["Q5_0", "BF16"])
@pytest.mark.parametrize("shape", [(96,), (0, 96), (3, 5, 96), (2, 2, 3, 96)])
def test_any_rank_round_trips(backend, format, shape):
    raw = random_bytes(format, (12, 5, 96)).ravel()[
        : random_bytes(format, (1, 96)).size * torch.Size(shape[:-1]).numel()
    ]
    w = QTensor.from_bytes(raw.tobytes(), format, shape, backend)
    assert w.to_bytes() == copy.deepcopy(w).to_bytes() == raw.tobytes()
    assert torch.equal(w.dequantize().cpu(), w.to("reference").dequantize())
    assert w.dequantize().shape == shape


def test_slices_by_experts_rows_and_column_blocks(backend):
    w = QTensor.from_bytes(random_bytes("Q4_K", (3, 20, 768)), "Q4_K", (3, 20, 768), backend)
    for key in (1, slice(1, 3), (2, slice(3, 19, 2)), (slice(None), slice(None), slice(256, 768))):
        assert torch.equal(w[key].dequantize(), w.dequantize()[key])
    with pytest.raises(InputError, match="blocks of 256"):
        w[0, :, :128]


def test_some_rows_of_one_expert(backend):
    matrix = random_matrix("Q4_K", 3, 150, 256)
    rows = backend.dequantize_rows(moved(matrix, backend), 2, range(64, 150), torch.float32)
    assert torch.equal(rows.cpu(), REFERENCE.dequantize(matrix)[2, 64:])


def test_large_ids_do_not_wrap_into_range(backend):
    w = QTensor.from_bytes(random_bytes("Q8_0", (4, 96)), "Q8_0", (4, 96), backend)
    rows = ops.embedding(torch.tensor([[1, 2**32 + 1]], device=backend.device), w)
    assert torch.equal(rows[0, 0], w.dequantize()[1])
    assert not rows[0, 1].any()


@pytest.mark.parametrize(
    ("raw", "format", "shape", "message"),
    [
        (bytes(18), "Q4_0", (2, 32), "18 bytes.* 36"),
        (bytes(144), "Q4_K", (2, 128), "whole Q4_K blocks of 256"),
        (bytes(4), "I32", (1, 1), "I32"),
        (torch.zeros(18), "Q4_0", (1, 32), "float32"),
    ],
)
def test_bytes_that_do_not_fit_are_refused(raw, format, shape, message):
    with pytest.raises(InputError, match=message):
        QTensor.from_bytes(raw, format, shape)
