import json
import math

import numpy as np
import pytest

from nybble import gguf
from nybble.cli.inspect import inspect
from nybble.gguf import TensorInfo


@pytest.fixture
def model(tmp_path):
    metadata = {"name": "[red]\x1b[2J\n", "tokens": [b"\xff"] * 1000, "limit": math.inf}
    tensors = [TensorInfo.of("w", "Q4_K", (2, 256)), TensorInfo.of("odd", "F32", (8,))]
    path = tmp_path / "m.gguf"
    gguf.write(path, metadata, tensors, [np.zeros(tensor.nbytes, np.uint8) for tensor in tensors])
    content = bytearray(path.read_bytes())
    content[content.index(b"odd") + 15] = 153
    path.write_bytes(content)
    return str(path)


def test_the_listing_shows_text_as_text(model, capsys):
    inspect(model, tensors=True)
    output = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "\x1b" not in output and r"name [red]\x1b[2J\n" in lines and "tokens 1,000 values" in " ".join(lines)
    assert {"w Q4_K 2 x 256", "odd unknown (153) 8", "Q4_K 1 512 0.0 4.50"} <= set(lines)


def test_json_is_whole_and_strict(model, capsys):
    inspect(model, as_json=True)
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (len(result["metadata"]["tokens"]), result["metadata"]["limit"]) == (1000, None)
    assert result["tensors"][0] == {"name": "w", "type": "Q4_K", "shape": [2, 256], "bytes": 288}
