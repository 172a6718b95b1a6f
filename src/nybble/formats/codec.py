"""Blocks to fields and back, and fields to weights, for any quantised declaration."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import numpy.typing as npt

from nybble.formats.bits import Array, BitMap, Constant, Gather, inverted
from nybble.formats.format import Format, Grid, Integer, Table

Blocks = npt.NDArray[np.uint8]  # [n, block_bytes]

_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_PARITY = (np.bitwise_count(np.arange(128)) & 1).astype(np.int32)

# A base-3 byte is a fraction of 256 whose digits are the trits. Widened, they take 2 bits each, the first lowest.
_DIGITS = np.arange(5)
_WIDE_TRITS = (np.arange(256)[:, None] * 3**_DIGITS % 256 * 3 >> 8) @ 4**_DIGITS
_NARROW_TRITS = ((np.arange(1024)[:, None] >> 2 * _DIGITS & 3) @ 3 ** (4 - _DIGITS) * 256 + 242) // 243


def normal_bytes(format: Format) -> int:
    return format.block_bytes + format.base3_bytes


def normalize(format: Format, blocks: Array, constant: Constant = np.asarray) -> Array:
    """File blocks as `format.fields` sees them, with each field unsigned and in whole bits."""
    if format.signed:
        return blocks ^ constant(_sign_bits(format))
    if trits := format.base3_bytes:
        source = np.r_[np.arange(trits).repeat(2), trits : format.block_bytes]
        role = np.r_[np.tile([0, 256], trits), [512] * (format.block_bytes - trits)]
        table = np.r_[_WIDE_TRITS & 255, _WIDE_TRITS >> 8, :256].astype(np.uint8)
        return constant(table)[blocks[:, constant(source)] + constant(role)]
    return blocks


def denormalize(format: Format, blocks: Array, constant: Constant = np.asarray) -> Array:
    if trits := format.base3_bytes:
        low, rest = np.r_[: 2 * trits : 2, 2 * trits : normal_bytes(format)], format.block_bytes - trits
        weight, role = (constant(np.repeat(pair, [trits, rest]).astype(np.int32)) for pair in ([256, 0], [0, 1024]))
        high = blocks[:, constant(np.r_[low[:trits] + 1, low[trits:]])] * weight
        return constant(np.r_[_NARROW_TRITS, :256].astype(np.uint8))[blocks[:, constant(low)] + high + role]
    return blocks ^ constant(_sign_bits(format)) if format.signed else blocks


def unpack(format: Format, blocks: Array, constant: Constant = np.asarray) -> dict[str, Array]:
    """Each field as unsigned int32 [n, values]; d and m are the bits of a float16."""
    blocks = normalize(format, blocks, constant)
    return {name: gather(blocks, constant) for name, gather in _unpackers(format).items()}


def pack(format: Format, fields: Mapping[str, npt.NDArray[np.integer]]) -> Blocks:
    """The inverse of `unpack`."""
    values = np.hstack([fields[name] for name in format.fields]).astype(np.uint16, order="C")
    return np.asarray(denormalize(format, packer(format)(values.view(np.uint8)).astype(np.uint8, order="C")))


def decode(format: Format, blocks: Array, constant: Constant = np.asarray) -> Array:
    """float32 [n, block_size], equal to what ggml decodes."""
    fields = unpack(format, blocks, constant)
    halves = constant(_HALVES)
    scales: Array = constant(format.scale.values)[fields["s"]] if "s" in fields else format.scale.factor
    if "d" in fields:
        scales = scales * halves[fields["d"]]
    weights = _codes(format, fields, constant).reshape(*scales.shape, format.group_size) * scales[:, :, None]
    if "t" in fields:
        weights -= (halves[fields["m"]] * constant(np.arange(256, dtype=np.float32))[fields["t"]])[:, :, None]
    elif "m" in fields:
        weights += halves[fields["m"]][:, :, None]
    return weights.reshape(len(blocks), format.block_size)


def _codes(format: Format, fields: Mapping[str, Array], constant: Constant) -> Array:
    match format.code:
        case Integer(zero):
            return constant(np.arange(256, dtype=np.float32) - zero)[fields["q"]]
        case Table(values):
            return constant(np.array(values, np.float32))[fields["q"]]
        case Grid(_, values) as grid:
            signs = fields["sign"]
            if has_parity(format):
                sevens = sum(signs[:, bit::7] << bit for bit in range(7))
                eights = sevens | constant(_PARITY)[sevens] << 7
                signs = (eights[:, :, None] >> constant(np.arange(8)) & 1).reshape(len(signs), format.block_size)
            levels = constant(grid.levels)[fields["q"]].reshape(*signs.shape, format.block_size // signs.shape[1])
            return constant(np.array(values, np.float32))[levels + 8 * signs[:, :, None]]
    raise TypeError(f"{format.name} has no codes")


def has_parity(format: Format) -> bool:
    return 8 * len(format.fields.get("sign", [])) == 7 * format.block_size


@cache
def _sign_bits(format: Format) -> Blocks:
    assert format.signed
    mask = np.zeros(format.block_bytes, np.uint8)
    mask[format.fields[format.signed][:, -1] // 8] = 0x80
    return mask


@cache
def _unpackers(format: Format) -> dict[str, Gather]:
    return {name: Gather.of(bit_map) for name, bit_map in format.fields.items()}


@cache
def packer(format: Format) -> Gather:
    """Normalised blocks from every value of every field, each as 16 bits."""
    padded: list[BitMap] = [
        np.pad(bit_map, ((0, 0), (0, 16 - bit_map.shape[1])), constant_values=-1) for bit_map in format.fields.values()
    ]
    return Gather.of(inverted(np.vstack(padded), normal_bytes(format)))
