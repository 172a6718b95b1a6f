"""What the kernel tests share: the back ends under test, guarded inputs, and comparison with the reference."""

from dataclasses import fields, is_dataclass, replace
from math import prod

import numpy as np
import pytest
import torch

from nybble import backends, formats
from nybble.backends.records import Matrix

REFERENCE = backends.resolve("reference")
HAS_CARD = torch.cuda.is_available()
needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a GPU")
GUARD = 256  # bytes

# Normalised mean squared error. The first is ggml's own bound for a matmul.
BOUNDS = {"fast": 5e-4, "bf16": 5e-5, "tf32": 2e-6, "f32": 1e-10}


def gpu(**options):
    """The Triton kernels: on the card, or else in the interpreter."""
    pytest.importorskip("triton")
    from nybble.backends.gpu import GpuBackend
    from tests.support import interpreter

    interpreter.mend()
    return GpuBackend(torch.device("cuda:0" if HAS_CARD else "cpu"), **options)


def tuned(name, **options):
    return gpu(**options) if name == "gpu" else backends.resolve(name, **options)


def guarded(tensor, device):
    """A copy with 0xFF bytes on both sides, so that a read outside it gives NaN."""
    memory = torch.full((2 * GUARD + tensor.nbytes,), 255, dtype=torch.uint8, device=device)
    return memory[GUARD : GUARD + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def random_bytes(format, shape, seed=0):
    format = formats.named(format)
    blocks = formats.random_blocks(format, prod(shape) // format.block_size, np.random.default_rng(seed))
    return blocks.reshape(*shape[:-1], format.row_bytes(shape[-1]))


def random_matrix(format, *shape, seed=0):
    return REFERENCE.store(random_bytes(format, shape, seed), formats.named(format), shape)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def moved(value, backend):
    """Arguments made for the reference, as `backend` takes them."""
    if isinstance(value, Matrix):
        matrix = backend.store(REFERENCE.fetch(value), value.format, value.shape)
        return replace(matrix, streams=tuple(guarded(stream, backend.device) for stream in matrix.streams))
    if isinstance(value, torch.Tensor):
        return guarded(value, backend.device)
    if is_dataclass(value):
        return replace(value, **{field.name: moved(getattr(value, field.name), backend) for field in fields(value)})
    if isinstance(value, dict):
        return {key: moved(item, backend) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(moved(item, backend) for item in value)
    return value


def error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).square().sum() / expected.square().sum().clamp(min=1e-300))


def assert_matches_reference(backend, operation, *args, bound=None, **kwargs):
    actual = getattr(backend, operation)(*moved(args, backend), **moved(kwargs, backend))
    assert error(actual, getattr(REFERENCE, operation)(*args, **kwargs)) <= (bound or BOUNDS[backend.precision])
