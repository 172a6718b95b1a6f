"""Gated DeltaNet: a convolution over all tokens at once, the recurrence with its state in registers, a gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu import chunked
from nybble.backends.gpu.chunked import Rule, log_decay, memory_of
from nybble.backends.gpu.job import sigmoid
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Batch, DeltaNet, RecurrentState

_FEWEST_FOR_CHUNKS = 16


@triton.jit
def _input_before(
    qkv: tl.tensor, stride: tl.tensor, history: tl.tensor, batch: Batch, token: tl.tensor, channel: tl.tensor,
    live: tl.tensor, channels: tl.tensor, BACK: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution's input BACK tokens before `token`: from this step, from the state, or zero before the start."""
    sequence = tl.load(batch.owners + token)
    within = token - tl.load(batch.starts + sequence) - BACK
    kept = history + (tl.load(batch.slots + sequence).to(tl.int64) * (TAPS - 1) + TAPS - 1 + within) * channels
    source = tl.where(within >= 0, qkv + (token - BACK).to(tl.int64) * stride, kept)
    return tl.load(source + channel, live & (tl.load(batch.positions + token) >= BACK), 0.0)


@triton.jit
def _convolve(
    qkv: tl.tensor, stride: tl.tensor, taps: tl.tensor, history: tl.tensor, batch: Batch, mixed: tl.tensor,
    channels: tl.tensor, key_channels: tl.tensor, eps: tl.tensor,
    KEY_SIZE: tl.constexpr, BLOCK: tl.constexpr, PADDED: tl.constexpr, TAPS: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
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
def _load_token(
    rule: Rule, token: tl.tensor, live: tl.tensor, key: tl.tensor, value: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    head, token = tl.program_id(1), tl.cast(token, tl.int64)
    row, keys = rule.mixed + token * rule.channels, rule.key_heads * KEY_SIZE
    q_at = row + head % rule.key_heads * KEY_SIZE + key
    return (
        tl.load(q_at, live & (key < KEY_SIZE), 0.0),
        tl.load(q_at + keys, live & (key < KEY_SIZE), 0.0),
        tl.load(row + 2 * keys + head * VALUE_SIZE + value, live & (value < VALUE_SIZE), 0.0),
        tl.load(rule.decay + token * rule.decay_stride + head, live, 0.0),
        tl.load(rule.beta + token * rule.beta_stride + head, live, 0.0),
    )


@triton.jit
def _recur(
    rule: Rule, batch: Batch, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK value columns of one head's memory for one sequence: columns never meet."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    key, value = tl.arange(0, PADDED)[None, :], tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None]
    await_inputs(PTX)
    begin, end, place, kept, memory = memory_of(rule, batch, key, value, KEY_SIZE, VALUE_SIZE)
    current = _load_token(rule, begin, begin < end, key, value, KEY_SIZE, VALUE_SIZE)
    for token in tl.range(begin, end, num_stages=1):
        q, k, v, decay, beta = current
        current = _load_token(rule, token + 1, token + 1 < end, key, value, KEY_SIZE, VALUE_SIZE)
        memory *= tl.exp(log_decay(rule, head, decay))
        memory += k * ((v - tl.sum(memory * k, 1, keep_dims=True)) * sigmoid(beta))
        y = tl.sum(memory * q, 1, keep_dims=True) * KEY_SIZE**-0.5
        tl.store(rule.out + (tl.cast(token, tl.int64) * heads + head) * VALUE_SIZE + value, y, value < VALUE_SIZE)
    tl.store(place, memory, kept)


@triton.jit
def _gate(
    y: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, norm: tl.tensor, eps: tl.tensor, out: tl.tensor,
    qkv: tl.tensor, stride: tl.tensor, history: tl.tensor, batch: Batch, channels: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, TAPS: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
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
        channel = head * BLOCK + tl.arange(0, BLOCK)
        inputs: tl.tuple = ()
        for tap in tl.static_range(TAPS - 1):
            inputs += (
                _input_before(
                    qkv, stride, history, batch, token, channel, channel < channels, channels, TAPS - 2 - tap, TAPS
                ),
            )
        tl.debug_barrier()  # the history shifts in place
        kept = history + tl.load(batch.slots + sequence).to(tl.int64) * (TAPS - 1) * channels + channel
        for tap in tl.static_range(TAPS - 1):
            tl.store(kept + tap * channels, inputs[tap], channel < channels)


def run(
    target: Target,
    projections: tuple[Tensor, ...],
    spec: DeltaNet,
    state: RecurrentState,
    batch: Batch,
    out: Tensor,
    may_chunk: bool,
) -> None:
    qkv, decay, beta, gate = projections
    (tokens, channels), taps = qkv.shape, spec.convolution.shape[1]
    _, heads, key_size, value_size = state.memory.shape
    padded, longest, batch = power_of_two(key_size), batch.longest, batch._replace(longest=0)  # no variant for each
    mixed, y = qkv.new_empty(qkv.shape), qkv.new_empty(out.shape)
    target.launch(
        _convolve, (tokens, ceil_div(channels, 4 * key_size)),
        qkv, qkv.stride(0), spec.convolution, state.history, batch, mixed, channels, spec.key_heads * key_size,
        spec.norm.eps, key_size, 4, padded, taps,
    )  # fmt: skip
    gates = (decay, decay.stride(0), beta, beta.stride(0), spec.decay_rate, spec.decay_bias)
    rule = Rule(mixed, channels, spec.key_heads, *gates, state.memory, y)
    if may_chunk and longest >= _FEWEST_FOR_CHUNKS:
        chunked.run(target, rule, batch, longest)
    else:
        block = 8  # one warp with no barriers, whose rows of the memory are whole 32-byte sectors
        grid = (len(batch.slots), heads, ceil_div(value_size, block))
        target.launch(_recur, grid, rule, batch, key_size, value_size, padded, block, num_warps=1)
    target.launch(
        _gate, (tokens, heads), y, gate, gate.stride(0), *spec.norm, out, qkv, qkv.stride(0), state.history, batch,
        channels, value_size, power_of_two(value_size), power_of_two(ceil_div(channels, heads)), taps, num_warps=1,
    )  # fmt: skip
