"""Phi-3 and Phi-4."""

from nybble.models.decoder import Decoder


class Phi3(Decoder):
    def fused_gate_and_up(self, index: int, suffix: str) -> str | None:
        return f"blk.{index}.ffn_up{suffix}"
