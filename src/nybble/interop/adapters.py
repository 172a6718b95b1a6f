"""LoRA adapters: read from peft's folders or from GGUF files, checked against a model, and written as GGUF."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from nybble import formats, gguf, models
from nybble.errors import FormatError, InputError, UnsupportedError, naming
from nybble.gguf import File, TensorInfo
from nybble.interop.places import Part, Places
from nybble.models.adapted import LOOKED_UP, Delta
from nybble.models.plan import excerpts
from nybble.models.settings import Settings
from nybble.nn.loading import dense
from nybble.quantizer.convert.sources import read_json, read_tensors
from nybble.source import open_model

_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_GGUF_NAME = re.compile(r"(.+)\.lora_([ab])")
# With these, or another start for the factors, the adapted model is not the base plus B A.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication", "target_parameters"),
    *("arrow_config", "kasa_config"),
)
_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter(path: str | os.PathLike[str], base: File) -> dict[str, Delta]:
    """A GGUF adapter or a folder that peft saved, by the names of the base's tensors and with its scale folded in."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)
    adapter = None if os.path.isdir(path) else File(path)  # noqa: PTH112 (Path's raises on a long name)
    with naming(f"adapter {path}"):
        deltas = _from_gguf(adapter, base) if adapter else _from_peft(path, Places(base))
        if not deltas:
            raise FormatError("it has no tensors for the language model")
        matrices = {name for excerpt in excerpts(models.survey(base)[0]) for name in excerpt.names}
        if strays := deltas.keys() - matrices - {"output.weight"}:
            raise UnsupportedError(f"it changes {min(strays)!r}, which is not a matrix that the model uses")
        if broken := [name for name, delta in deltas.items() if not all(part.isfinite().all() for part in delta)]:
            raise FormatError(f"its factors for {broken[0]!r} hold NaN or infinite weights")
    return deltas


def export_lora(adapter: Any, base: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Writes a peft model's active adapter, or a folder that peft saved, as a GGUF adapter for the model `base`."""
    file = open_model(base)
    gguf.check_destination(out, file.paths)
    if isinstance(adapter, str | os.PathLike):
        gguf.check_destination(out, [adapter, *Path(adapter).glob("adapter_*.*")])
        deltas = read_adapter(adapter, file)
    elif hasattr(adapter, "peft_config"):
        with TemporaryDirectory() as folder:
            name, state = adapter.active_adapter, dict(adapter.named_parameters())
            adapter.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False, state_dict=state)
            deltas = read_adapter(Path(folder, "" if name == "default" else name), file)
    else:
        raise InputError(f"adapter is a {type(adapter).__name__}, and must be a peft model or a folder")
    if "output.weight" not in file.tensors and deltas.keys() & {"output.weight", "token_embd.weight"}:
        raise UnsupportedError("llama.cpp cannot adapt an embedding or output that is tied; nybble takes peft's folder")

    factors = {}
    for name, (a, b) in deltas.items():
        factors[f"{name}.lora_a"], factors[f"{name}.lora_b"] = (b, a.mT) if name in LOOKED_UP else (a, b)
    metadata = {
        "general.architecture": file.metadata["general.architecture"],
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 0.0,  # no further scale: peft's may differ from matrix to matrix
    }
    tensors = [TensorInfo.of(name, "F32", tuple(factor.shape)) for name, factor in factors.items()]
    gguf.write(out, metadata, tensors, (factor.numpy() for factor in factors.values()))


def _from_gguf(adapter: File, base: File) -> dict[str, Delta]:
    keys, architecture = Settings(adapter.metadata), base.metadata.get("general.architecture")
    if (keys.value("general.type", ""), keys.value("adapter.type", "")) != ("adapter", "lora"):
        raise FormatError("this is not a LoRA adapter")
    if (own := keys.value("general.architecture")) != architecture:
        raise FormatError(f"it is for the architecture {own!r:.40}, and {base.path.name} has {architecture!r:.40}")
    if "adapter.alora.invocation_tokens" in keys:
        raise keys.unsupported("adapter.alora.invocation_tokens")
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in adapter.tensors.items():
        if not (match := _GGUF_NAME.fullmatch(name)) or tensor.format not in formats.WEIGHTS:
            raise UnsupportedError(f"tensor {name!r} is not a LoRA factor")
        factors[match[1]][match[2]] = dense(adapter, name)

    deltas, alpha = {}, keys.factor("adapter.lora.alpha", 0)
    for name, a, b in _pairs(factors):
        a, b = (b.mT, a) if name in LOOKED_UP else (a, b)
        _check_fit(name, a, b, _shape(base, name), base)
        deltas[name] = Delta(a, b * (alpha / b.shape[-1] if alpha else 1))
    return deltas


def _from_peft(folder: Path, places: Places) -> dict[str, Delta]:
    config, base = _peft_config(folder), places.file
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, source in read_tensors(folder, [folder / "adapter_model.safetensors"]).items():
        if match := _PEFT_NAME.fullmatch(name):
            is_flipped = match[2] and len(source.shape) == 2
            values = source.read().float()
            factors[match[1]]["ab"[(match[3] == "B") != bool(is_flipped)]] = values.T if is_flipped else values
        elif ".base_layer." not in name or name.endswith(".bias"):  # peft saves a copy of an adapted embedding
            raise UnsupportedError(f"tensor {name!r:.100} is not a LoRA factor")

    pieces: dict[str, list[Delta]] = defaultdict(list)
    for module, a, b in _pairs(factors):
        if (inner := places.family.text_name(f"{module}.weight")) is None:
            continue
        name = places.family.renamed(inner)
        parts = places.parts(name, len(b)) or [Part(name, torch.arange(_shape(base, name)[-2]))]
        _check_fit(name, a, b, (sum(len(rows) for _, rows in parts), _shape(base, parts[0].name)[-1]), base)
        order, b = places.column_order(name, a.shape[1]), b * _peft_scale(config, module, len(a))
        for (target, rows), values in zip(parts, torch.split(b, [len(rows) for _, rows in parts]), strict=True):
            spread = b.new_zeros(_shape(base, target)[-2], len(a)).index_copy_(0, rows, values)
            pieces[target].append(Delta(a if order is None else a[:, order], spread))
    return {
        name: Delta(torch.cat([delta.a for delta in deltas]), torch.cat([delta.b for delta in deltas], 1))
        for name, deltas in pieces.items()
    }


def _peft_config(folder: Path) -> Settings:
    if not (folder / "adapter_config.json").is_file():
        raise FormatError("there is no adapter_config.json; give a folder that peft saved, or a GGUF file")
    if not (folder / "adapter_model.safetensors").is_file():
        raise FormatError("there is no adapter_model.safetensors; a pickled .bin file is never read")
    config = Settings(read_json(folder / "adapter_config.json"))
    if config.value("peft_type") != "LORA":
        raise config.unsupported("peft_type")
    if config.value("init_lora_weights", True) not in _STARTS:
        raise config.unsupported("init_lora_weights")
    for key in _VARIANTS:
        if config.value(key, False):
            raise config.unsupported(key)
    return config


def _peft_scale(config: Settings, module: str, rank: int) -> float:
    """The keys of alpha_pattern are regular expressions for a name's end. Only those that cannot run long are taken."""
    alpha, patterns = config.number("lora_alpha", 8, zero=True), Settings(config.table("alpha_pattern"))
    for key in patterns.metadata:
        glob = key.replace(".*", "*").replace("\\.", ".").removesuffix("$")
        if not re.fullmatch(r"\^?[\w.*]+", glob):
            raise config.unsupported("alpha_pattern")
        if fnmatchcase(f".{module}", f".{glob[1:]}" if glob.startswith("^") else f"*.{glob}"):
            alpha = patterns.number(key, zero=True)
            break
    return float(alpha / (rank**0.5 if config.flag("use_rslora", False) else rank))


def _pairs(factors: Mapping[str, Mapping[str, Tensor]]) -> Iterator[tuple[str, Tensor, Tensor]]:
    for name, pair in factors.items():
        if len(pair) < 2 or min(factor.ndim for factor in pair.values()) < 2:
            raise FormatError(f"one of the two factors for {name!r:.100} is missing or not a matrix")
        yield name, pair["a"], pair["b"]


def _shape(base: File, name: str) -> tuple[int, ...]:
    """A vector counts as one row, and a tied embedding as the output too."""
    tensor = base.tensors.get(name) or base.tensors.get("token_embd.weight" if name == "output.weight" else "")
    if tensor is None:
        blocks = base.metadata.get(f"{base.metadata.get('general.architecture')}.block_count")
        raise FormatError(f"it changes {name!r:.100}, which {base.path.name} ({blocks!r:.20} layers) does not have")
    return tensor.shape if len(tensor.shape) > 1 else (1, *tensor.shape)


def _check_fit(name: str, a: Tensor, b: Tensor, shape: tuple[int, ...], base: File) -> None:
    rank = b.shape[-1]
    if not rank or (a.shape, b.shape) != ((*shape[:-2], rank, shape[-1]), (*shape[:-1], rank)):
        raise FormatError(
            f"its factors for {name!r} are {list(b.shape)} by {list(a.shape)}, and {base.path.name} has {list(shape)}"
        )
