"""Builds a `transformers` model with no weights, then gives it a GGUF file's, one at a time and still packed."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from nybble import backends, models, nn
from nybble.backends.records import Activation, Precision
from nybble.backends.reference.linear import activate
from nybble.errors import FormatError, ResourceError, UnsupportedError
from nybble.gguf import File
from nybble.interop.places import Part, Places
from nybble.layers import Rope
from nybble.nn.loading import dense
from nybble.nn.modules import Weight
from nybble.ops.checks import FLOATS, check_choice
from nybble.progress import progress
from nybble.source import open_model
from nybble.tensor import QTensor
from nybble.text import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IF_ABSENT = {"layer_output_scale.weight": 1, "ffn_down_exps.scale": 1, "ffn_gate_inp.bias": 0}


def to_transformers(
    model: str | os.PathLike[str],
    device: backends.Device = "cpu",
    dtype: torch.dtype | None = None,
    precision: Precision = "fast",
    *,
    context: int | None = None,
    attn_implementation: str | None = None,
) -> "PreTrainedModel":
    """The causal language model of anything that `nybble.load` takes, in evaluation mode.

    `dtype` is that of activations and small tensors: by default float32 on a CPU, and bfloat16 on a GPU.
    """
    try:
        from transformers import AutoConfig, AutoModelForCausalLM
    except ModuleNotFoundError as error:
        raise ResourceError("to_transformers needs transformers: install nybble[transformers]") from error

    backend = backends.resolve(device, precision=precision)
    dtype = dtype or (torch.float32 if backend.device.type == "cpu" else torch.bfloat16)
    check_choice("dtype", str(dtype), tuple(map(str, FLOATS)))
    file = open_model(model)
    places = Places(file, context)
    places.description.refuse_differences()
    try:
        config = AutoConfig.for_model(**places.description.config, **_special_tokens(file))
    except (ValueError, StrictDataclassError) as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise UnsupportedError(f"transformers cannot build {file.path.name}: {reason:.100}") from error
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attn_implementation)

    wanted = {tensor.name: tensor.nbytes for tensor in models.used_tensors(file.metadata, file.tensors)}
    with progress(f"Loading {file.path.name}", sum(wanted.values())) as advance:
        filler = _Filler(places, backend, dtype, lambda name: advance(wanted.pop(name, 0)))
        filler.fill_attention(built.model)
        filler.fill(built)
    if unused := [name for name in wanted if not name.startswith("rope_")]:
        raise UnsupportedError(f"transformers' {config.model_type} has no place for the tensor {unused[0]!r}")
    result: PreTrainedModel = built.eval()
    return result


def _special_tokens(file: File) -> dict[str, Any]:
    tokenizer = Tokenizer(file.metadata)
    stops = sorted(tokenizer.stop_ids, key=lambda token: token != tokenizer.eos_id)
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": stops or None, "pad_token_id": None}


class GatedExperts(torch.nn.Module):
    """Takes the place of the experts in any of `transformers`' mixtures."""

    def __init__(self, gates: nn.Experts, ups: nn.Experts, downs: nn.Experts, activation: Activation) -> None:
        super().__init__()
        self.gates, self.ups, self.downs, self.activation = gates, ups, downs, activation

    def forward(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        y: Tensor = self.downs(activate(self.gates(x, ids), self.ups(x, ids), self.activation), ids)
        return (y * shares[..., None]).sum(1).to(x.dtype)


class ReorderedLinear(nn.Linear):
    """Its file has the columns in another order. Blocks cannot be cut, so the inputs follow that order."""

    order: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input[..., self.order])


class _Filler:
    """Names are the converter's. Each of the file's tensors that is read is reported to `used`."""

    def __init__(
        self, places: Places, backend: backends.Backend, dtype: torch.dtype, used: Callable[[str], None]
    ) -> None:
        self.places, self.file, self.family = places, places.file, places.family
        self.backend, self.dtype, self.used = backend, dtype, used

    def fill_attention(self, decoder: Any) -> None:
        """The scores' scale and RoPE's frequencies are the ones that nybble's engine uses."""
        rotary, description = decoder.rotary_emb, self.places.description
        for index, layer in description.attentions.items():
            decoder.layers[index].self_attn.scaling = layer.spec.scale
            kind = "" if hasattr(rotary, "inv_freq") else f"{description.kinds[index]}_"
            pairs = len(getattr(rotary, f"{kind}inv_freq"))
            rope = layer.rope or Rope(torch.zeros(pairs))
            if len(rope.frequencies) != pairs:
                raise UnsupportedError(f"transformers would rotate {pairs} pairs, not {len(rope.frequencies)}")
            for buffer in ("inv_freq", "original_inv_freq"):
                rotary.register_buffer(kind + buffer, rope.frequencies.to(self.backend.device), persistent=False)
            setattr(rotary, f"{kind}attention_scaling", rope.magnitude)

    def fill(self, model: Any) -> None:
        for path, module in list(model.named_modules()):
            if isinstance(module, torch.nn.Embedding):
                model.set_submodule(path, self._embedding(self._name(f"{path}.weight"), module))
            elif path == "lm_head" and "output.weight" not in self.file.tensors:
                model.lm_head = self._projection(nn.Linear, "output", model.get_input_embeddings().weight)
            elif isinstance(module, torch.nn.Linear):
                model.set_submodule(path, self._linear(self._name(f"{path}.weight"), module))
            elif path.endswith(".experts"):
                model.set_submodule(path, self._experts(path.split(".")[2]))
            else:
                for key, old in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                    if old.is_meta:
                        values = self._small(self._name(f"{path}.{key}"), old.shape)
                        setattr(module, key, type(old)(values) if isinstance(old, torch.nn.Parameter) else values)

    def _name(self, key: str) -> str:
        return self.family.renamed(self.family.text_name(key) or key)

    def _embedding(self, name: str, old: torch.nn.Embedding) -> nn.Embedding:
        new = nn.Embedding(self._weight(name, old.weight.shape))
        if hasattr(old, "embed_scale"):  # Gemma's; peft looks for it under that name
            new.scale = torch.tensor(old.embedding_dim**0.5, device=self.backend.device)
            if name.startswith("per_layer"):
                new.scale /= self.family.depth**0.5
            vars(new)["embed_scale"] = float(new.scale)
        return new

    def _linear(self, name: str, old: torch.nn.Linear) -> nn.Linear:
        order, weight = self.places.column_order(name, old.in_features), self._weight(name, old.weight.shape)
        new = self._projection(nn.Linear if order is None else ReorderedLinear, name.removesuffix(".weight"), weight)
        if order is not None:
            new.register_buffer("order", order.to(self.backend.device), persistent=False)
        linear: nn.Linear = new
        return linear

    def _experts(self, block: str) -> GatedExperts:
        config, decoder = self.places.description.config, self.places.description.decoder
        count, inner = decoder.expert_count, config.get("moe_intermediate_size", config["intermediate_size"])

        def stack(role: str, *shape: int) -> Any:
            stem = f"blk.{block}.ffn_{role}_exps"
            return self._projection(nn.Experts, stem, self._weight(f"{stem}.weight", (count, *shape)))

        gates, ups = (stack(role, inner, decoder.width) for role in ("gate", "up"))
        return GatedExperts(gates, ups, stack("down", decoder.width, inner), decoder.activation)

    def _projection(self, kind: Any, stem: str, weight: Weight) -> Any:
        has_bias = self.places.parts(f"{stem}.bias", weight.shape[-2])
        bias = self._small(f"{stem}.bias", weight.shape[:-1]) if has_bias else None
        return kind(weight, bias, scale=self._scale(stem, weight), precision=self.backend.precision)

    def _scale(self, stem: str, weight: Weight) -> Tensor | None:
        """For each row, or for each expert. Gemma 4's router holds two tensors that are named like scales."""
        if self.family.architecture == "gemma4" and stem.endswith(("ffn_gate_inp", "ffn_down_exps")):
            return None
        parts = self.places.parts(f"{stem}.weight", weight.shape[-2])
        names = [part.name.removesuffix("weight") + "scale" for part in parts] or [f"{stem}.scale"]
        if not all(name in self.file.tensors for name in names):
            return None
        scales = [self._read(name).flatten() for name in names]
        if len(scales) > 1:
            scales = [scale.expand(len(part.rows)) for scale, part in zip(scales, parts, strict=True)]
        return torch.cat(scales).to(self.backend.device)

    def _weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        parts = self._parts(name, shape[-2])
        formats = {self.file.tensors[part.name].format.name for part in parts}
        if len(formats) > 1:
            raise UnsupportedError(f"transformers has {name!r} as one matrix, and the file as {len(formats)} formats")
        if (columns := self.file.tensors[parts[0].name].shape[-1]) != shape[-1]:
            raise FormatError(f"{name!r} has {columns} columns in {self.file.path.name}, not {shape[-1]}")
        pieces = [self._file_rows(part) for part in parts]
        data = np.concatenate(pieces, -2) if len(pieces) > 1 else pieces[0]
        weight = Weight.of(QTensor.from_bytes(data, formats.pop(), shape, self.backend), self.dtype)
        for part in parts:
            self.file.release(part.name)
            self.used(part.name)
        return weight

    def _file_rows(self, part: Part) -> Any:
        data = self.file.data(part.name).reshape(*self.places.shape(part.name)[:-1], -1)
        is_whole = np.array_equal(part.rows, range(data.shape[-2]))
        return data if is_whole else data.take(part.rows.numpy(), -2)

    def _small(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.file.tensors and (role := name.split(".", 2)[-1]) in _IF_ABSENT:
            return torch.full(shape, _IF_ABSENT[role], dtype=self.dtype, device=self.backend.device)
        axis = int("_exps.bias" in name)
        pieces = [self._read(part.name).index_select(axis, part.rows) for part in self._parts(name, shape[axis])]
        return self.family.restored(name, torch.cat(pieces, axis)).view(shape).to(self.backend.device, self.dtype)

    def _parts(self, name: str, rows: int) -> list[Part]:
        if not (parts := self.places.parts(name, rows)):
            raise UnsupportedError(f"transformers needs a tensor {name!r}, which {self.file.path.name} lacks")
        return parts

    def _read(self, name: str) -> Tensor:
        self.used(name)
        return dense(self.file, name)
