import errno

import gguf as package
import numpy as np
import pytest

import nybble
from nybble import gguf
from nybble.gguf import TensorInfo

VECTOR = [TensorInfo.of("v", "F32", (3,))]


def test_the_gguf_package_reads_it(tmp_path):
    metadata = {"n": 3, "x": 0.5, "yes": True, "ids": [1, -1], "scores": [0, 0.5], "words": ["é"], "u8": np.uint8(1)}
    blocks = np.arange(2 * 34, dtype=np.uint8).reshape(2, 34)
    tensors = [*VECTOR, TensorInfo.of("w", "Q8_0", (2, 32))]
    gguf.write(tmp_path / "a.gguf", metadata, tensors, [np.float32([1, 2, 3]), blocks[0], blocks[1]])

    reader = package.GGUFReader(tmp_path / "a.gguf")
    assert {key: reader.fields[key].contents() for key in metadata} == metadata
    kinds = [reader.fields[key].types[-1].name for key in metadata]
    assert kinds == ["UINT32", "FLOAT32", "BOOL", "INT32", "FLOAT32", "STRING", "UINT8"]
    assert [tensor.data.tolist() for tensor in reader.tensors] == [[1, 2, 3], blocks.tolist()]


def test_a_rewrite_gives_the_same_bytes(tmp_path):
    metadata = {"small": np.int16([1, 2]), "wide": np.float64(0.1), "raw": [b"\xff", ""], "blank": ""}
    gguf.write(tmp_path / "a.gguf", metadata, [TensorInfo.of("w", "Q2_0", (1, 64))], [np.arange(18, dtype=np.uint8)])
    file = gguf.open(tmp_path / "a.gguf")
    tensors = list(file.tensors.values())
    gguf.write(tmp_path / "b.gguf", file.metadata, tensors, map(file.data, file.tensors), types=file.types)
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()


def test_the_layout_of_an_earlier_file_is_not_carried_over(tmp_path):
    gguf.write(tmp_path / "a.gguf", {"general.alignment": 64, "split.count": 3, "n": 1})
    assert gguf.open(tmp_path / "a.gguf").metadata == {"n": 1}


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), nybble.ResourceError)],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    def data():
        yield np.float32([1])
        raise failure

    (tmp_path / "a.gguf").write_text("old")
    with pytest.raises(raised):
        gguf.write(tmp_path / "a.gguf", {}, VECTOR, data())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.gguf", "old")]


@pytest.mark.parametrize("sizes", [[2], [4], [3, 1]])
def test_data_of_the_wrong_size_is_refused(tmp_path, sizes):
    with pytest.raises(ValueError, match="given"):
        gguf.write(tmp_path / "a.gguf", {}, VECTOR, [np.zeros(size, np.float32) for size in sizes])
    assert not list(tmp_path.iterdir())


def test_a_bad_destination_is_refused_before_any_work(tmp_path):
    with pytest.raises(nybble.ResourceError, match="MB are free"):
        gguf.write(tmp_path / "a.gguf", {}, [TensorInfo.of("w", "F32", (2**25, 2**25))])
    with pytest.raises(nybble.InputError, match="no folder"):
        gguf.write(tmp_path / "absent" / "a.gguf", {})
    with pytest.raises(nybble.InputError, match="not a regular file"):
        gguf.write(tmp_path, {})
