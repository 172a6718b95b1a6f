"""Where a GGUF file holds each tensor of a checkpoint: the converter, run backwards."""

from typing import NamedTuple

import torch
from torch import Tensor

from nybble import models
from nybble.errors import FormatError
from nybble.gguf import File
from nybble.interop.config import Description
from nybble.quantizer.convert.families import find_family

_FUSED = {  # a file may have either side, whichever the checkpoint has
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    **{f"ffn_gate_up{kind}": (f"ffn_gate{kind}", f"ffn_up{kind}") for kind in ("", "_exps", "_shexp")},
}


class Part(NamedTuple):
    """Some rows of one of the file's tensors, in the checkpoint's order."""

    name: str
    rows: Tensor


class Places:
    def __init__(self, file: File, context: int | None = None) -> None:
        self.file = file
        models.survey(file)
        decoder = models.outline(file, context)
        self.description = Description(file.metadata["general.architecture"], decoder)
        # The family is asked only for names and orders, which do not depend on these two.
        self.family = find_family(self.description.config | {"per_layer_config": {}, "tie_word_embeddings": True})

    def parts(self, name: str, rows: int) -> list[Part]:
        """The rows of the tensor that the converter would call `name`, part after part; none if it is absent."""
        head, _, suffix = name.rpartition(".")
        block, dot, role = head.rpartition(".")

        def sibling(role: str) -> str:
            return f"{block}{dot}{role}.{suffix}"

        if name in self.file.tensors:
            found = [self._whole(name)]
        elif role in _FUSED and all(sibling(half) in self.file.tensors for half in _FUSED[role]):
            found = [self._whole(sibling(half)) for half in _FUSED[role]]
        elif fused := next((it for it in _FUSED if role in _FUSED[it] and sibling(it) in self.file.tensors), None):
            whole, later = self._whole(sibling(fused)), _FUSED[fused][::-1].index(role)
            start = 0 if role == _FUSED[fused][0] else len(whole.rows) - (later + 1) * rows  # the rest are of one size
            found = [Part(whole.name, whole.rows[max(start, 0) : start + rows])]
        else:
            return []

        if (held := sum(len(part.rows) for part in found)) != rows:
            raise FormatError(f"{name!r} has {held} rows in {self.file.path.name}, not {rows}")
        order = self._order(name, 0, rows)
        return found if order is None else [Part(found[0].name, found[0].rows[order.argsort()])]

    def column_order(self, name: str, columns: int) -> Tensor | None:
        """For each of the file's columns, the checkpoint's. None if they are the same."""
        return self._order(name, 1, columns)

    def row_axis(self, name: str) -> int:
        """Experts come before it."""
        return int("_exps." in name and len(self.file.tensors[name].shape) > 1)

    def shape(self, name: str) -> tuple[int, ...]:
        """With or without leading axes of size 1, as the checkpoint has it."""
        shape = self.file.tensors[name].shape
        return (1, shape[-1]) if name.endswith("ffn_gate_inp_shexp.weight") else shape

    def _whole(self, name: str) -> Part:
        return Part(name, torch.arange(self.shape(name)[self.row_axis(name)], device="cpu"))

    def _order(self, name: str, axis: int, size: int) -> Tensor | None:
        reordering = self.family.reordering(name)
        return reordering.order(size) if reordering and reordering.axis == axis else None
