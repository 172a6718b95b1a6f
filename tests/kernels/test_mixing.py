"""Attention and DeltaNet, over several steps of several sequences."""

from dataclasses import replace

import pytest
import torch

from nybble.backends.cache_codes import LEVELS
from nybble.backends.records import PAGE, Attention, Batch, DeltaNet, Norm, RecurrentState
from nybble.backends.reference.attention import packed, rotate, unpacked
from tests.support.kernels import BOUNDS, REFERENCE, assert_matches_reference, error, gpu, moved, needs_card, randn

# Each step gives the tokens that each of three sequences adds: prompts, a mixed step, single tokens, a few each.
STEPS = [(150, 3, 63), (1, 70, 1), (1, 1, 1), (3, 2, 4)]
PAGES = torch.tensor([[7, 2, 5, 0], [1, 8, 0, 0], [6, 3, 0, 0]], dtype=torch.int32)


def batches(steps):
    lengths = torch.zeros(len(steps[0]), dtype=torch.int32)
    for counts in map(torch.tensor, steps):
        positions = torch.cat([length + torch.arange(count) for length, count in zip(lengths, counts, strict=True)])
        owners = torch.arange(len(counts)).repeat_interleave(counts)
        starts = torch.cat([torch.zeros(1), counts.cumsum(0)])
        slots = torch.tensor([2, 0, 3][: len(counts)])
        yield Batch(
            *(part.int() for part in (positions, owners, starts, PAGES[: len(counts)], slots)), int(counts.max())
        )
        lengths += counts


def attend(backend, spec, kv_type, heads, kv_heads, size, pairs, gated=False, steps=STEPS):
    cache, outputs = backend.allocate_cache(9, kv_heads, size, kv_type), []
    for tensor in cache.tensors:
        tensor.view(torch.uint8).fill_(255)  # NaN in every slot that is not written
    spec, frequencies = moved((spec, 1e4 ** -(torch.arange(pairs) / pairs)), backend)
    for batch in batches(steps):
        fused = randn(9 * PAGE, 2 * heads + 2 * kv_heads, size)[batch.positions + 3 * PAGE * batch.owners]
        fused, batch = moved((fused, batch), backend)
        q_and_gate, k, v = fused.split([2 * heads, kv_heads, kv_heads], 1)
        extras = {"rotations": backend.rotations(batch.positions, frequencies, 1.1) if pairs else None}
        extras["gate"] = q_and_gate[:, 1::2] if gated else None
        outputs.append(backend.attention(q_and_gate[:, ::2], k, v, spec, cache, batch, **extras))
        again = backend.attention(q_and_gate[:, ::2], k * 0, v * 0, spec, cache, batch, append=False, **extras)
        assert error(again, outputs[-1]) < BOUNDS[backend.precision]
    return outputs


def assert_same_attention(backend, bound, *args, **kwargs):
    for actual, expected in zip(attend(backend, *args, **kwargs), attend(REFERENCE, *args, **kwargs), strict=True):
        assert error(actual, expected) < bound


def head_norm(size, seed):
    return Norm(1 + randn(size, seed=seed) / 2, 1e-6)


@pytest.mark.parametrize(
    ("spec", "heads", "kv_heads", "size", "pairs", "gated"),
    [
        (Attention(0.125), 6, 2, 64, 32, False),
        (Attention(0.2, True, 40, sinks=randn(2)), 2, 2, 96, 48, False),
        (Attention(0.3, True, None, None, head_norm(32, 1), head_norm(32, 2), head_norm(32, 3)), 5, 1, 32, 4, True),
        (Attention(0.3, window=4), 4, 1, 8, 0, False),
    ],
    ids=["grouped", "window-sinks", "norms-partial-gate", "tiny-unrotated"],
)
def test_attention(exact, spec, heads, kv_heads, size, pairs, gated):
    assert_same_attention(exact, BOUNDS["f32"], spec, "f32", heads, kv_heads, size, pairs, gated)


@pytest.mark.parametrize("kv_type", ["f16", "bf16", *LEVELS])
def test_cache_types(backend, kv_type):
    steps = [(66, 3, 9), (1, 18, 1), *STEPS[2:]] if "interpreter" in backend.describe() else STEPS
    assert_same_attention(backend, BOUNDS["fast"], Attention(0.1), kv_type, 4, 1, 128, 64, steps=steps)


@pytest.mark.parametrize(("kv_type", "size", "window"), [("q8_0", 64, None), ("iq4_nl", 96, None), ("q4_0", 64, 5)])
def test_a_quantised_cache_unpacked_for_prompts_in_company(kv_type, size, window):
    spec, steps = Attention(0.1, window=window), [(70, 3, 1), (32, 1, 2)]
    assert_same_attention(gpu(), BOUNDS["fast"], spec, kv_type, 8, 1, size, 32, steps=steps)


def test_a_quantised_cache_unpacked_for_a_prompt_and_one_token():
    assert_same_attention(gpu(), BOUNDS["fast"], Attention(0.1), "q8_0", 8, 1, 64, 32, steps=[(3, 3), (1, 66)])


@needs_card
@pytest.mark.parametrize(("size", "window"), [(64, None), (128, None), (256, None), (256, 100)])
def test_enough_rows_to_fill_a_card(size, window):
    steps = [(130, 63, 70), (60, 65, 58)]
    assert_same_attention(gpu(), BOUNDS["fast"], Attention(0.1, window=window), "f16", 96, 8, size, 32, steps=steps)


def test_a_quantised_cache_with_a_window_sinks_and_an_odd_head(backend):
    spec = Attention(0.2, True, 40, sinks=randn(1))
    assert_same_attention(backend, BOUNDS["fast"], spec, "q8_0", 1, 1, 96, 48, steps=[(67,), (1,)])


@pytest.mark.parametrize(("kv_type", "share"), [("q8_0", 0.94), ("q5_0", 0.91), ("q4_0", 0.91), ("iq4_nl", 0.88)])
def test_the_cache_rounds_with_less_error_than_mapping_the_peak_to_the_end(kv_type, share):
    x, levels = randn(2000, 32), torch.tensor(LEVELS[kv_type])
    scale = x.gather(1, x.abs().argmax(1, keepdim=True)) / levels[0]
    plain = levels[(x[..., None] / scale[..., None] - levels).abs().argmin(-1)] * scale
    assert error(unpacked(packed(x, kv_type), kv_type), x) < share * error(plain, x)
    assert not unpacked(packed(x * 0, kv_type), kv_type).any()


@pytest.mark.parametrize(("rows", "size"), [(3, 1), (700, 8), (5, 128), (2, 16384)])
def test_hadamard(backend, rows, size):
    assert_matches_reference(backend, "hadamard", randn(rows, size), bound=BOUNDS["f32"])


def test_deterministic_attention_does_not_depend_on_chunking(deterministic):
    backend = deterministic
    whole, parts = (
        torch.cat(attend(backend, Attention(0.125), "f16", 3, 1, 64, 32, steps=steps))
        for steps in ([(140,)], [(1,), (7,), (130,), (1,), (1,)])
    )
    assert torch.equal(whole, parts)


def test_scores_past_the_range_of_float16(backend):
    q = torch.full((2, 1, 128), 30.0)
    v = torch.tensor([1.0, 3.0])[:, None, None].repeat(1, 1, 128)
    q, v, batch = moved((q, v, next(batches([(2,)]))), backend)
    out = backend.attention(q, q, v, Attention(1.0), backend.allocate_cache(9, 1, 128, "f16"), batch)
    assert out[1].tolist() == pytest.approx([2] * 128, rel=torch.finfo(torch.float16).eps)


def test_the_two_pairings_of_rotation():
    rotations = REFERENCE.rotations(torch.tensor([1]), torch.tensor([1, 0.01]))
    x = torch.tensor([[[1.0, 2, 3, 4]]])
    assert rotate(x, rotations, False).flatten().tolist() == pytest.approx([-1.1426, 1.9221, 2.9599, 4.0298], abs=1e-4)
    assert rotate(x, rotations, True).flatten().tolist() == pytest.approx([-1.9841, 1.9599, 2.4624, 4.0198], abs=1e-4)


@pytest.mark.parametrize("precision", ["f32", "fast"])
@pytest.mark.parametrize("alike", [0, 5], ids=["unlike-keys", "alike-keys"])
def test_delta_net(backend, precision, alike):
    backend = replace(backend, precision=precision)
    key_heads, heads, key_size, value_size = 2, 4, 16, 32
    widths = [2 * key_heads * key_size + heads * value_size, heads, heads, heads * value_size]
    spec = DeltaNet(key_heads, randn(widths[0], 4), -randn(heads).abs() / 4, randn(heads), head_norm(value_size, 1))
    state = RecurrentState(torch.full((4, 3, widths[0]), torch.nan), torch.full((4, heads, key_size, value_size), 9.0))
    tuned_spec, tuned_state = moved((spec, state), backend)
    for batch in batches([(70, 2, 5), (1, 17, 1), (1, 1, 1)]):
        fused = randn(len(batch.positions), sum(widths)) + alike * randn(sum(widths), seed=1)
        actual = backend.delta_net(
            *moved(fused, backend).split(widths, 1), tuned_spec, tuned_state, moved(batch, backend)
        )
        assert error(actual, REFERENCE.delta_net(*fused.split(widths, 1), spec, state, batch)) < BOUNDS[precision]
