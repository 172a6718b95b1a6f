"""The reader, on files built byte by byte here and by the `gguf` package."""

import contextlib
import gc
import struct
import subprocess
import sys
import tracemalloc

import gguf as package
import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nybble
from nybble import gguf

U8, U32, STRING, ARRAY = 0, 4, 8, 9
F32, Q4_K, Q2_0 = 0, 12, 42


def text(value):
    value = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(value)) + value


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def u32(name, value):
    return key(name, U32, struct.pack("<I", value))


def record(name, dims, kind=F32, offset=0):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def build(keys=(), records=(), data=b"", *, version=3, alignment=32, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(records), len(keys))))
    header += b"".join([*keys, *records])
    return header + bytes(-len(header) % alignment if data else 0) + data


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "model.gguf"
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        return gguf.open(path)

    return read


def test_agrees_with_the_gguf_package(tmp_path):
    writer = package.GGUFWriter(tmp_path / "a.gguf", "llama")
    values = {"uint8": 200, "int8": -5, "uint16": 60000, "int16": -300, "uint32": 2**32 - 1, "int32": -7}
    values |= {"float32": 0.5, "bool": True, "string": "héllo", "uint64": 2**63, "int64": -(2**62), "float64": 0.1}
    for kind, value in values.items():
        writer.add_key_value(kind, value, package.GGUFValueType[kind.upper()])
        writer.add_key_value(f"{kind}s", [value] * 2, package.GGUFValueType.ARRAY, package.GGUFValueType[kind.upper()])
    blocks = np.random.default_rng(0).integers(256, size=(2, 3, 288), dtype=np.uint8)
    writer.add_tensor("experts", blocks, raw_dtype=package.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    file = gguf.open(tmp_path / "a.gguf")
    for kind, value in values.items():
        assert (file.metadata[kind], type(file.metadata[kind]), file.types[kind]) == (value, type(value), kind)
        assert (file.metadata[f"{kind}s"], file.types[f"{kind}s"]) == ([value] * 2, kind)
    assert (file.tensors["experts"].format.name, file.tensors["experts"].shape) == ("Q4_K", (2, 3, 512))
    np.testing.assert_array_equal(file.data("experts"), blocks)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("padding", [0, 60])
@pytest.mark.parametrize(
    ("header_end", "alignment", "start"),
    [(130, 16, 144), (130, 32, 160), (130, 64, 192), (128, 64, 128), (130, 24, 144), (130, 1, 130)],
)
def test_alignment(read, version, padding, header_end, alignment, start):
    def header(name):
        return build([u32("general.alignment", alignment)], [record(name, [1])], version=version)

    name = "t" * (header_end - len(header("")))
    file = read(header(name).ljust(start, b"\xff") + struct.pack("<f", 1.5) + bytes(padding))
    assert file.data(name).view(np.float32).tolist() == [1.5]


def test_odd_but_valid_content(read):
    nested = key("nested", ARRAY, struct.pack("<IQ", ARRAY, 2) + 2 * struct.pack("<IQB", U8, 1, 7))
    keys = [nested, key("empty", ARRAY, struct.pack("<IQ", U32, 0)), key("raw", STRING, text(b"\xe6\xad"))]
    file = read(build(keys, [record("late", [1], offset=32), record("scalar", []), record("none", [4, 0])], bytes(36)))
    assert (file.metadata["nested"], file.metadata["empty"]) == ([[7], [7]], [])
    assert file.metadata["raw"].encode("utf-8", "surrogateescape") == b"\xe6\xad"
    assert [file.data(name).shape for name in file.tensors] == [(4,), (4,), (0, 16)]


def test_an_unknown_type_still_lists_metadata(read):
    file = read(build([u32("answer", 42)], [record("odd.weight", [32], kind=153)], bytes(32)))
    assert file.metadata == {"answer": 42}
    with pytest.raises(nybble.FormatError, match=r"odd\.weight.* 153"):
        file.data("odd.weight")


BAD = {
    "is empty": b"",
    "web page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "safetensors": struct.pack("<Q", 20) + b'{"__metadata__":{}} ',
    "big-endian": b"GGUF\0\0\0\3" + bytes(16),
    "version 1 ": build(version=1),
    "version 4 ": build(version=4),
    "the header would run past the end": b"GGUF\3\0",
    "tensors would run past the end": build(counts=(2**60, 0)),
    "keys would run past the end": build(counts=(0, 2**60)),
    "100,000 array elements": build([key("a", ARRAY, struct.pack("<IQ", U8, 100_000))]),
    "a string would run past": build([key("a", STRING, struct.pack("<Q", 2**64 - 1))]),
    "nested more than": build([key("a", ARRAY, struct.pack("<IQ", ARRAY, 1) * 5000)]),
    "unknown type 13": build([key("a", 13, b"")]),
    "key 'a' appears twice": build([u32("a", 1), u32("a", 2)]),
    "key is empty": build([u32("", 1)]),
    "alignment is 0": build([u32("general.alignment", 0)]),
    "alignment is 12": build([u32("general.alignment", 12)]),
    "alignment is 'x'": build([key("general.alignment", STRING, text("x"))]),
    "tensor 't' appears twice": build([], [record("t", [8]), record("t", [8], offset=32)], bytes(64)),
    "5 dimensions": build([], [record("t", [1] * 5)], bytes(32)),
    "longer than 64": build([], [record("t" * 100, [1])], bytes(32)),
    "impossible shape": build([], [record("t", [2**63, 2**63, 0])], bytes(32)),
    "not whole Q4_K blocks": build([], [record("t", [128, 2], Q4_K)], bytes(144)),
    "not a multiple of 32": build([], [record("t", [1], offset=4)], bytes(32)),
    "'t' ends at byte 18,446": build([], [record("t", [8], offset=2**64 - 32)], bytes(32)),
    "truncated": build([], [record("t", [8])], bytes(31)),
    "'a' and 'b' are overlapping": build([], [record("a", [4096], Q2_0), record("b", [4096], Q2_0, 1088)], bytes(2304)),
    "is not named like": build([u32("split.count", 2)]),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_files_name_the_cause(read, cause):
    with pytest.raises(nybble.FormatError) as error:
        read(BAD[cause])
    path, message = str(error.value).split(": ", 1)
    assert path.endswith("model.gguf") and cause in message and "\n" not in message


@pytest.mark.parametrize(
    "start",
    [
        build([key("a", ARRAY, struct.pack("<IQ", U8, 10**8))]),
        build([key("a", STRING, struct.pack("<Q", 10**9))]),
        build(counts=(10**7, 0)),
    ],
)
def test_a_damaged_count_in_a_huge_file_allocates_little(tmp_path, start):
    with (tmp_path / "sparse.gguf").open("wb") as stream:
        stream.write(start)
        stream.truncate(2 << 30)
    tracemalloc.start()
    with pytest.raises(nybble.FormatError, match="damaged"):
        gguf.open(tmp_path / "sparse.gguf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(nybble.InputError, match="no such file"):
        gguf.open(tmp_path / "absent.gguf")
    with pytest.raises(nybble.InputError, match="not a regular file"):
        gguf.open(tmp_path)


@pytest.fixture
def shards(tmp_path):
    writer = package.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1, small_first_shard=True)
    for value, name in enumerate(["token_embd.weight", "output.weight"]):
        writer.add_tensor(name, np.full((2, 4), value, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.mark.parametrize("given", range(3))
def test_any_shard_opens_them_all(shards, given):
    file = gguf.open(shards[given])
    assert (file.path, file.paths, file.metadata["general.architecture"]) == (shards[0], shards, "llama")
    assert [file.data(name).view(np.float32).mean() for name in ("token_embd.weight", "output.weight")] == [0, 1]


def test_a_misplaced_or_missing_shard_is_named(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(nybble.FormatError, match=r"m-00003-of-00003\.gguf.* shard 3 of 3"):
        gguf.open(shards[0])
    shards[2].unlink()
    with pytest.raises(nybble.FormatError, match=r"missing.*m-00003-of-00003\.gguf"):
        gguf.open(shards[0])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count mapped pages differently")
def test_release_drops_resident_pages(read):
    file = read(build([], [record("t", [4096, 4096])], b"\1" * (64 << 20)))
    data = file.data("t")
    assert data.max() == 1
    gc.collect()
    before = psutil.Process().memory_info().rss
    file.release("t")
    assert before - psutil.Process().memory_info().rss > 56 << 20
    assert data[-1, -1] == 1


def test_reading_imports_nothing_heavy():
    code = "import sys, nybble.gguf, nybble.hub; print({'torch', 'numba', 'gguf'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


VALID = build(
    [u32("general.alignment", 32), key("tokens", ARRAY, struct.pack("<IQ", STRING, 2) + text("a") + text("bc"))],
    [record("a", [256, 1], Q4_K), record("b", [4, 2], offset=160)],
    bytes(192),
)


def test_every_truncation_is_refused(read):
    assert list(read(VALID).tensors) == ["a", "b"]
    for length in range(len(VALID)):
        with pytest.raises(nybble.FormatError):
            read(VALID[:length])


extremes = st.sampled_from([0, 1, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).map(lambda n: struct.pack("<Q", n))


@settings(max_examples=600, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(st.lists(st.tuples(st.integers(4, len(VALID) - 192), st.binary(min_size=1, max_size=4) | extremes), max_size=3))
def test_a_mutated_file_is_refused_or_wholly_readable(read, edits):
    content = bytearray(VALID)
    for position, replacement in edits:
        content[position : position + len(replacement)] = replacement
    with contextlib.suppress(nybble.FormatError):
        file = read(content)
        for name, tensor in file.tensors.items():
            assert file.data(name).size == tensor.nbytes <= len(content)
            file.release(name)
