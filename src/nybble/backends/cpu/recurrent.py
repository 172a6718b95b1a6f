"""Gated DeltaNet, a token at a time: the same arithmetic however a sequence is cut into steps."""

from math import gcd
from typing import cast

from torch import Tensor

from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Record, Variable, local, loop, strips, when
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.runtime import empty, run
from nybble.backends.cpu.values import F32, Value, concat, constant, external, fma, minimum, where
from nybble.backends.records import Batch, DeltaNet, RecurrentState

_CHANNELS = 1024  # in a task of the convolution


def delta_net(
    isa: Isa,
    qkv: Tensor,
    decay: Tensor,
    beta: Tensor,
    gate: Tensor,
    spec: DeltaNet,
    state: RecurrentState,
    batch: Batch,
) -> Tensor:
    (_, heads, key_size, value_size), sequences = state.memory.shape, len(batch.starts) - 1
    mixed, out, parts = empty(*qkv.shape), empty(*gate.shape), -(-qkv.shape[1] // _CHANNELS)
    taps, sizes = Fixed(spec.convolution.shape[1]), Fixed((key_size, value_size))
    convolve = Launch(isa, _convolve, len(qkv) * parts, qkv, spec.convolution, taps, state.history, batch, mixed)
    remember = Launch(isa, _remember, sequences, qkv, state.history, batch)
    recur = Launch(isa, _recur, heads * sequences, mixed, decay, beta, gate, spec, state.memory, batch, sizes, out)
    run(isa, [convolve], [remember, recur])
    return out


def _input(qkv: Array, history: Array, batch: Record, sequence: Value, token: Value, part: Lanes) -> Value:
    """The convolution's input for a token, which may lie before the sequence's first in this step."""
    start, value = batch.starts[sequence], Variable(constant(0, F32, WIDE))
    with when(token >= start):
        value.value = qkv[token, part]
    with when((token < start) & (batch.positions[start] > 0)):
        value.value = history[batch.slots[sequence], history.shape[1] + token - start, part]
    return cast(Value, value.value)


def _convolve(
    isa: Isa, task: Value, qkv: Array, kernel: Array, taps: int, history: Array, batch: Record, mixed: Array
) -> None:
    channels = qkv.shape[1]
    parts = (channels + _CHANNELS - 1) // _CHANNELS
    token, first = task // parts, task % parts * _CHANNELS
    for part in strips(minimum(first + _CHANNELS, channels), first):
        rows = (minimum(channels - 1, part.start + lane) for lane in range(WIDE))
        weights, total = concat([kernel[row, Lanes(0, taps)] for row in rows]), constant(0, F32, WIDE)
        for tap in range(taps):
            x = _input(qkv, history, batch, batch.owners[token], token + (tap + 1 - taps), part)
            total = fma(x, weights[tap::taps], total)
        mixed[token, part] = maths.silu(total)


def _remember(isa: Isa, sequence: Value, qkv: Array, history: Array, batch: Record) -> None:
    stop, length = batch.starts[sequence + 1], history.shape[1]
    with when(stop > batch.starts[sequence]):
        for age in loop(length):
            for part in strips(qkv.shape[1]):
                x = _input(qkv, history, batch, sequence, stop - length + age, part)
                history[batch.slots[sequence], age, part] = x


def _recur(
    isa: Isa,
    task: Value,
    mixed: Array,
    decays: Array,
    betas: Array,
    gate: Array,
    spec: Record,
    memories: Array,
    batch: Record,
    sizes: tuple[int, int],
    out: Array,
) -> None:
    """One value head of one sequence. The columns of its memory are independent, so they go a strip at a time."""
    (key_size, value_size), sequences = sizes, batch.starts.shape[0] - 1
    sequence, head, width = task % sequences, task // sequences, gcd(value_size, isa.register_bytes)
    query, key, y = local(key_size), local(key_size), local(value_size)
    for token in loop(batch.starts[sequence], batch.starts[sequence + 1]):
        memory = memories[batch.slots[sequence], head]
        with when(batch.positions[token] == 0):
            for row in loop(key_size):
                memory[row, Lanes(0, value_size)] = 0
        for index, (unit, factor) in enumerate(((query, key_size**-0.5), (key, 1))):
            x = mixed[token, Lanes((index * spec.key_heads + head % spec.key_heads) * key_size, key_size)]
            unit[Lanes(0, key_size)] = x * (maths.inverse_root(maths.total(x * x), 1, spec.norm.eps) * factor)
        decay = maths.exp(spec.decay_rate[head] * _softplus(decays[token, head] + spec.decay_bias[head]))
        beta = maths.sigmoid(betas[token, head])

        for first in loop(0, value_size, width):
            part, total = Lanes(first, width), Variable(constant(0, F32, width))
            for row in loop(key_size):
                total.value = fma(memory[row, part], key[row], total.value)
            value = mixed[token, Lanes(2 * spec.key_heads * key_size + head * value_size + first, width)]
            error, total.value = (value - total.value * decay) * beta, constant(0, F32, width)
            for row in loop(key_size):
                memory[row, part] = updated = fma(error, key[row], memory[row, part] * decay)
                total.value = fma(updated, query[row], total.value)
            y[part] = total.value
        whole = Lanes(head * value_size, value_size)
        out[token, whole] = maths.normalized(y[Lanes(0, value_size)], spec.norm) * maths.silu(gate[token, whole])


def _softplus(x: Value) -> Value:
    return where(x > 20, x, external("log1pf", F32, maths.exp(x)))
