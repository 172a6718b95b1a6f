import copy
import pickle

import numpy as np
import pytest

from nybble import InputError, formats
from nybble.formats.codec import denormalize, normalize
from nybble.formats.layout import BYTE_WISE, NIBBLE_WISE, reorder
from tests.support.vectors import GGML

each_format = pytest.mark.parametrize("format", formats.QUANTIZED, ids=lambda format: format.name)


def ggml_blocks(format):
    return GGML[format.name].reshape(-1, format.block_bytes)


def test_all_of_ggmls_formats_are_declared():
    assert {f"{format.name}.values" for format in formats.QUANTIZED} == {key for key in GGML if "." in key}
    assert len(formats.QUANTIZED) == 25


@each_format
def test_decodes_exactly_as_ggml(format):
    decoded = formats.decode(format, ggml_blocks(format))
    np.testing.assert_array_equal(decoded.reshape(16, 1024), GGML[f"{format.name}.values"], strict=True)


@each_format
def test_pack_inverts_unpack(format):
    blocks = ggml_blocks(format)
    np.testing.assert_array_equal(formats.pack(format, formats.unpack(format, blocks)), blocks)


@each_format
@pytest.mark.parametrize("order", [BYTE_WISE, NIBBLE_WISE], ids=["bytes", "nibbles"])
def test_reorder_loses_no_bit(format, order):
    noise = np.random.default_rng(0).integers(256, size=(64, format.block_bytes), dtype=np.uint8)
    blocks = ggml_blocks(format) if format.base3_bytes else noise  # not every byte is five trits
    plan = reorder(format, order)
    streams = plan.forward(normalize(format, blocks)).astype(np.uint8)
    assert streams.shape[1] == sum(plan.layout.stream_bytes)
    np.testing.assert_array_equal(denormalize(format, plan.backward(streams).astype(np.uint8)), blocks)


@each_format
def test_random_blocks_look_like_weights(format):
    weights = formats.decode(format, formats.random_blocks(format, 512, np.random.default_rng(0)))
    assert 0.01 < weights.std() < 0.04
    assert abs(weights.mean()) < 0.002


def test_small_float_scales_at_their_edges():
    assert formats.named("MXFP4").scale.values[[0, 1, 128, 255]].tolist() == [2.0**-128, 2.0**-127, 1, 2.0**127]
    assert formats.named("NVFP4").scale.values[[0, 1, 0x38, 0x7E, 0x7F]].tolist() == [0, 2.0**-10, 0.5, 224, 0]


def test_formats_are_found_by_name_and_keep_their_identity():
    format = formats.named("q4_k")
    assert format is formats.BY_ID[12] is copy.deepcopy(format) is pickle.loads(pickle.dumps(format))
    with pytest.raises(InputError, match="Q4_K_M"):
        formats.named("Q4_K_M")
