"""Gated DeltaNet: a convolution over all tokens at once, the recurrence with its state in registers, a gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.job import sigmoid
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Batch, DeltaNet, RecurrentState


@triton.jit
def _input_before(qkv, stride, history, batch, token, channel, live, channels, BACK: tl.constexpr, TAPS: tl.constexpr):
    """The convolution's input BACK tokens before `token`: from this step, from the state, or zero before the start."""
    sequence = tl.load(batch.owners + token)
    within = token - tl.load(batch.starts + sequence) - BACK
    kept = history + (tl.load(batch.slots + sequence).to(tl.int64) * (TAPS - 1) + TAPS - 1 + within) * channels
    source = tl.where(within >= 0, qkv + (token - BACK).to(tl.int64) * stride, kept)
    return tl.load(source + channel, live & (tl.load(batch.positions + token) >= BACK), 0.0)


@triton.jit
def _convolve(
    qkv, stride, taps, history, batch, mixed, channels, key_channels, eps,
    KEY_SIZE: tl.constexpr, BLOCK: tl.constexpr, PADDED: tl.constexpr, TAPS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """A program fills BLOCK runs of KEY_SIZE channels of one token of `mixed`. Queries and keys get unit length."""
    token, within = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]) * KEY_SIZE + within
    live = (within < KEY_SIZE) & (channel < channels)
    await_inputs(PTX)
    x = tl.zeros((BLOCK, PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = _input_before(qkv, stride, history, batch, token, channel, live, channels, TAPS - 1 - tap, TAPS)
        x += earlier * tl.load(taps + channel * TAPS + tap, live, 0.0)
    x *= sigmoid(x)
    x = tl.where(channel < 2 * key_channels, x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + eps), x)
    tl.store(mixed + tl.cast(token, tl.int64) * channels + channel, x, live)


@triton.jit
def _load_token(mixed, gates, token, live, channels, q_at, k_at, v_at, key_live, value_live):
    row = mixed + tl.cast(token, tl.int64) * channels
    decay, decay_stride, beta, beta_stride = gates
    return (
        tl.load(row + q_at, live & key_live, 0.0),
        tl.load(row + k_at, live & key_live, 0.0),
        tl.load(row + v_at, live & value_live, 0.0),
        tl.load(decay + tl.cast(token, tl.int64) * decay_stride, live, 0.0),
        tl.load(beta + tl.cast(token, tl.int64) * beta_stride, live, 0.0),
    )


@triton.jit
def _recur(
    mixed, decay, decay_stride, beta, beta_stride, rates, biases, memories, batch, out, channels, key_heads,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK value columns of one head's memory for one sequence: columns never meet."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    key, value = tl.arange(0, PADDED)[None, :], tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None]
    key_live, value_live = key < KEY_SIZE, value < VALUE_SIZE
    q_at = head % key_heads * KEY_SIZE + key
    k_at, v_at = q_at + key_heads * KEY_SIZE, 2 * key_heads * KEY_SIZE + head * VALUE_SIZE + value
    gates = (decay + head, decay_stride, beta + head, beta_stride)
    await_inputs(PTX)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    begin, end = tl.load(batch.starts + sequence), tl.load(batch.starts + sequence + 1)
    place = ((tl.load(batch.slots + sequence).to(tl.int64) * heads + head) * KEY_SIZE + key) * VALUE_SIZE + value
    live = key_live & value_live & (begin < end)
    memory = tl.load(memories + place, live & (tl.load(batch.positions + begin, begin < end, 0) > 0), 0.0)

    current = _load_token(mixed, gates, begin, begin < end, channels, q_at, k_at, v_at, key_live, value_live)
    for token in tl.range(begin, end, num_stages=1):
        q, k, v, raw_decay, raw_beta = current
        current = _load_token(
            mixed, gates, token + 1, token + 1 < end, channels, q_at, k_at, v_at, key_live, value_live
        )
        raw_decay += bias
        memory *= tl.exp(rate * tl.where(raw_decay > 20, raw_decay, tl.log(1 + tl.exp(raw_decay))))
        memory += k * ((v - tl.sum(memory * k, 1, keep_dims=True)) * sigmoid(raw_beta))
        y = tl.sum(memory * q, 1, keep_dims=True) * KEY_SIZE**-0.5
        tl.store(out + (tl.cast(token, tl.int64) * heads + head) * VALUE_SIZE + value, y, value_live)
    tl.store(memories + place, memory, live)


@triton.jit
def _gate(
    y, gate, gate_stride, norm, eps, out, qkv, stride, history, batch, channels,
    SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, TAPS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """A program normalises and gates one head of one token. At a sequence's end, it also keeps BLOCK last inputs."""
    token, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    place, live = (tl.cast(token, tl.int64) * tl.num_programs(1) + head) * SIZE + column, column < SIZE
    await_inputs(PTX)
    x = tl.load(y + place, live, 0.0)
    z = tl.load(gate + tl.cast(token, tl.int64) * gate_stride + head * SIZE + column, live, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(norm + column, live, 0.0)
    tl.store(out + place, x * z * sigmoid(z), live)

    sequence = tl.load(batch.owners + token)
    if token + 1 == tl.load(batch.starts + sequence + 1):
        channel, inputs = head * BLOCK + tl.arange(0, BLOCK), ()
        for tap in tl.static_range(TAPS - 1):
            inputs = inputs + (
                _input_before(
                    qkv, stride, history, batch, token, channel, channel < channels, channels, TAPS - 2 - tap, TAPS
                ),
            )
        tl.debug_barrier()  # the history shifts in place
        kept = history + tl.load(batch.slots + sequence).to(tl.int64) * (TAPS - 1) * channels + channel
        for tap in tl.static_range(TAPS - 1):
            tl.store(kept + tap * channels, inputs[tap], channel < channels)


def run(
    target: Target, projections: tuple[Tensor, ...], spec: DeltaNet, state: RecurrentState, batch: Batch, out: Tensor
) -> None:
    qkv, decay, beta, gate = projections
    (tokens, channels), taps = qkv.shape, spec.convolution.shape[1]
    _, heads, key_size, value_size = state.memory.shape
    batch, padded = batch._replace(longest=0), power_of_two(key_size)  # no variant for each length
    mixed, y = qkv.new_empty(qkv.shape), qkv.new_empty(out.shape)
    target.launch(
        _convolve, (tokens, ceil_div(channels, 4 * key_size)),
        qkv, qkv.stride(0), spec.convolution, state.history, batch, mixed, channels, spec.key_heads * key_size,
        spec.norm.eps, key_size, 4, padded, taps,
    )  # fmt: skip
    block = 8  # one warp with no barriers, whose rows of the memory are whole 32-byte sectors
    target.launch(
        _recur, (len(batch.slots), heads, ceil_div(value_size, block)),
        mixed, decay, decay.stride(0), beta, beta.stride(0), spec.decay_rate, spec.decay_bias, state.memory, batch, y,
        channels, spec.key_heads, key_size, value_size, padded, block, num_warps=1,
    )  # fmt: skip
    target.launch(
        _gate, (tokens, heads), y, gate, gate.stride(0), *spec.norm, out, qkv, qkv.stride(0), state.history, batch,
        channels, value_size, power_of_two(value_size), power_of_two(ceil_div(channels, heads)), taps, num_warps=1,
    )  # fmt: skip
