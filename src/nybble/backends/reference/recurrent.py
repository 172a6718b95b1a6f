"""Gated DeltaNet, a token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nybble.backends.records import Batch, DeltaNet, RecurrentState
from nybble.backends.reference.linear import normalize


def delta_net(
    qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, spec: DeltaNet, state: RecurrentState, batch: Batch
) -> Tensor:
    _, heads, key_size, value_size = state.memory.shape
    decay = torch.exp(spec.decay_rate * F.softplus(decay + spec.decay_bias))
    out = qkv.new_empty(len(qkv), heads, value_size)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.view(-1, key_size).repeat(heads // spec.key_heads, 1)
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + spec.norm.eps)

    for token, slot in enumerate(batch.slots[batch.owners].tolist()):
        history, memory = state.history[slot], state.memory[slot]
        if batch.positions[token] == 0:
            history.zero_()
            memory.zero_()
        inputs = torch.cat([history, qkv[token, None]])
        history.copy_(inputs[1:])
        mixed = F.silu((inputs * spec.convolution.T).sum(0))
        q, k, v = torch.split(mixed, [spec.key_heads * key_size] * 2 + [heads * value_size])
        q, k = unit_heads(q) * key_size**-0.5, unit_heads(k)
        memory *= decay[token, :, None, None]
        error = (v.view(heads, -1) - torch.einsum("hk,hkv->hv", k, memory)) * beta[token, :, None].sigmoid()
        memory += k[:, :, None] * error[:, None, :]
        out[token] = torch.einsum("hk,hkv->hv", q, memory)
    return normalize(out, spec.norm).flatten(1) * F.silu(gate)
