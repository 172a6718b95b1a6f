"""Every instruction set runs the same cases: natively where it can, and otherwise with its instructions spelled out."""

from functools import cache

import numpy as np
import pytest
import torch

from nybble import ResourceError, formats
from nybble.backends.cpu import CpuBackend, compiler, runtime
from nybble.backends.cpu.isa import ALL, Isa, supported
from nybble.backends.cpu.language import Lanes
from nybble.backends.cpu.launch import Launch
from nybble.backends.cpu.values import I16, I32
from nybble.backends.records import Attention, Batch, DeltaNet, Norm, Projection, RecurrentState
from tests.support.kernels import BOUNDS, REFERENCE, error, moved, randn, random_matrix

# Between them: each kind of code, number of planes, group size, rule for scales and rule for offsets.
COVER = ["Q1_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "NVFP4", "IQ2_XS", "F16"]
INSTRUCTIONS = {
    "avx512-zen5": ["vpdpbusd", "vpdpwssd", "vpshufb", "zmm"],
    "avx512-vnni": ["vpdpbusd", "vpdpwssd", "vpshufb", "zmm"],
    "avx-vnni": ["{vex}\tvpdpbusd"],
    "avx2": ["vpmaddubsw"],
    "arm-dot": ["sdot", "tbl"],
}
FOREIGN = [isa for isa in ALL if not isa.runs_here()]


def name_of(isa):
    return isa.name


@cache
def backend_for(isa):
    if not isa.runs_here():  # its tiles and its coding of activations, on this processor's instructions
        base = type(supported()[0])
        names = "tile", "panels", "unsigned_weights", "has_pairs", "has_words", "adds_freely"
        traits = {trait: getattr(isa, trait) for trait in names}
        isa = type(f"Emulated{type(isa).__name__}", (base,), {**traits, "dot4": Isa.dot4})()
    return CpuBackend(torch.device("cpu"), isa=isa)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def mix(backend, kv_type, chunks):
    """Attention, then DeltaNet, over 70 tokens of one sequence."""
    cache, x, outputs = backend.allocate_cache(2, 1, 64, kv_type), randn(70, 5, 64), []
    spec = DeltaNet(1, randn(192, 4), -torch.ones(1), torch.zeros(1), Norm(torch.ones(64), 1e-6))
    state = RecurrentState(torch.empty(1, 3, 192), torch.empty(1, 1, 64, 64))
    for positions in torch.arange(70, dtype=torch.int32).split(chunks):
        part, count = x[positions], len(positions)
        batch = Batch(positions, positions * 0, ints(0, count), ints([1, 0]), ints(0), count)
        attended = backend.attention(*part.split([3, 1, 1], 1), Attention(0.125, window=50), cache, batch)
        inputs = part[:, :3].flatten(1), part[:, 3, :1], part[:, 3, 1:2], part[:, 4]
        outputs.append(torch.cat([attended, backend.delta_net(*inputs, spec, state, batch)], 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("format", COVER)
@pytest.mark.parametrize("isa", ALL, ids=name_of)
def test_products_are_right_and_the_same_alone_as_in_a_batch(isa, format):
    backend, x, parts = backend_for(isa), randn(39, 768), [Projection(random_matrix(format, 37, 768), randn(37))]
    expected, parts = REFERENCE.linear(x, parts), moved(parts, backend)
    together = backend.linear(x, parts)
    assert error(together, expected) < BOUNDS["fast"]
    assert torch.equal(torch.cat([backend.linear(token, parts) for token in x.split(1)]), together)


@pytest.mark.parametrize("isa", ALL, ids=name_of)
def test_mixing_is_right_and_the_same_in_any_chunks(isa):
    whole = mix(backend_for(isa), "q4_0", [70])
    assert error(whole, mix(REFERENCE, "q4_0", [70])) < 1e-6
    assert torch.equal(mix(backend_for(isa), "q4_0", [2, 61, 7]), whole)


@pytest.mark.parametrize("format", formats.QUANTIZED, ids=lambda format: format.name)
def test_the_largest_products_do_not_overflow(format):
    """Each token has the signs of one row's weights, and some rows hold only the least or the greatest code."""
    raw = REFERENCE.fetch(random_matrix(format, 16, 256)).reshape(16, -1, format.block_bytes)
    greatest = 2 if format.base3_bytes else (1 << format.fields["q"].shape[1]) - 1
    for row, code in enumerate((0, greatest, greatest >> 1)):
        fields = formats.unpack(format, raw[row])
        raw[row] = formats.pack(format, fields | {"q": np.full_like(fields["q"], code)})
    parts = [Projection(REFERENCE.store(raw.reshape(16, -1), format, (16, 256)))]
    weights, backend = REFERENCE.dequantize(parts[0].matrix), backend_for(supported()[0])
    x = torch.cat([weights.sign(), torch.ones(1, 256), -torch.ones(1, 256)])
    gap = backend.linear(x, moved(parts, backend)) - REFERENCE.linear(x, parts)
    assert (gap.abs() <= 0.02 * weights.abs().sum(1) + 1e-9).all()


@pytest.mark.parametrize("isa", supported(), ids=name_of)
def test_the_largest_products_of_float_weights_do_not_overflow(isa):
    """Rows and tokens that are level, that alternate, and that have one spike; with part of a unit at the end."""
    signs, spike = 1 - 2 * (torch.arange(600) // 2 % 2), torch.eye(600)[2]
    rows = torch.stack([torch.ones(600), -torch.ones(600), signs, spike, -spike, spike + 1e-3])
    backend, x = backend_for(isa), torch.cat([rows, 1e20 * rows] * 3)
    parts = [Projection(backend.store(rows.numpy().view(np.uint8), formats.named("F32"), (6, 600)))]
    together = backend.linear(x, parts)
    assert ((together - x @ rows.T).abs() <= 1e-3 * torch.outer(x.double().norm(dim=1), rows.norm(dim=1))).all()
    assert torch.equal(torch.cat([backend.linear(token, parts) for token in x.split(1)]), together)


@pytest.mark.parametrize("isa", FOREIGN, ids=name_of)
def test_other_instruction_sets_compile_to_their_instructions(isa, monkeypatch, tmp_path):
    listings, optimized = [], compiler.optimized

    def listed(name, routine, isa, *constants):
        module = optimized(name, routine, isa, *constants)
        listings.append(compiler.target(isa).emit_assembly(module.clone()))
        return module

    monkeypatch.setenv("NYBBLE_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "optimized", listed)
    monkeypatch.setattr(compiler, "_link", lambda name, code: {name: 0})
    monkeypatch.setattr(runtime.Program, "__call__", lambda program: None)
    never_run = type(f"NeverRun{type(isa).__name__}", (type(isa),), {"runs_here": lambda isa: True})()
    backend = CpuBackend(torch.device("cpu"), isa=never_run)
    backend.linear(randn(9, 256), moved([Projection(random_matrix(it, 16, 256)) for it in ("IQ2_XS", "F16")], backend))
    mix(backend, "f16", [70])
    assert [word for word in INSTRUCTIONS[isa.name] if word not in "".join(listings)] == []
    assert "vnni" not in isa.name or "vpmaddwd" not in "".join(listings)


@pytest.mark.parametrize("isa", FOREIGN, ids=name_of)
def test_an_instruction_set_that_the_processor_lacks_is_refused(isa):
    with pytest.raises(ResourceError, match=isa.name):
        CpuBackend(torch.device("cpu"), isa=isa)


def convert_halves(isa, task, bits, floats, widened, narrowed):
    part = Lanes(16 * task)
    widened[part] = isa.from_half(bits[part].to(I16))
    narrowed[part] = isa.to_half(floats[part]).to(I32)


@pytest.mark.parametrize("isa", supported(), ids=name_of)
def test_float16_converts_as_in_pytorch(isa):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    exact = bits.short().view(torch.float16).float()
    ties, widened, narrowed = (exact + exact.roll(1)) / 2, torch.empty(2**16), torch.empty_like(bits)
    for floats in (exact, ties, ties * 1.001):
        runtime.run(isa, [Launch(isa, convert_halves, 2**12, bits, floats, widened, narrowed)])
        torch.testing.assert_close(narrowed.short().view(torch.float16), floats.half(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(widened, exact, rtol=0, atol=0, equal_nan=True)
