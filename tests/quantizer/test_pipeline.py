"""`nybble quantize` and `nybble imatrix`, on tiny models."""

import os
import random
import signal
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import nybble
from nybble import backends, gguf, models
from nybble.cli import main
from nybble.quantizer import observer
from nybble.quantizer.convert import convert
from nybble.quantizer.imatrix import _Meter
from nybble.quantizer.importance import Entry, ImportanceMatrix
from nybble.source import open_model
from tests.support.checkpoints import random_model
from tests.support.kernels import needs_card
from tests.support.llama_cpp import llama_cpp_logits
from tests.support.models import SETTINGS, assert_match, run, tiny_model, tiny_parts, write_parts

TEXT = "".join(random.Random(0).choices("abcdefgh \n", k=2400))
CALIBRATION, UNSEEN = TEXT[:2200], list(TEXT[2200:].encode())
WIDE = {"block_count": 1, "embedding_length": 256, "feed_forward_length": 256}
needs_llama_cpp = pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_card)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(CALIBRATION)
    tiny_model(tmp_path / "in.gguf", settings=WIDE)
    return tmp_path


@pytest.fixture
def command(capsys):
    def call(line, status=0, device="cpu"):
        with pytest.raises(SystemExit) as ending:
            main([*line.split(), "--device", device])
        output = capsys.readouterr()
        assert (ending.value.code or 0) == status, output.err
        return output

    return call


def logits(path):
    return run(models.load(gguf.open(path), backends.resolve("reference")), UNSEEN)


def divergence(path, base="in.gguf"):
    truth = logits(base).log_softmax(-1)
    return (truth.exp() * (truth - logits(path).log_softmax(-1))).sum(-1).mean().item()


def test_the_output_is_the_same_model_in_fewer_bits(command):
    output = command(r"quantize in.gguf out.gguf q4_k_m --tensor-type attn_q=q8_0 --tensor-type attn_[qk]\.=Q5_1")
    source, result = gguf.open("in.gguf"), gguf.open("out.gguf")
    assert result.metadata == source.metadata | {"general.file_type": 15, "general.quantization_version": 2}
    types = [result.tensors[f"blk.0.attn_{part}.weight"].format.name for part in ("q", "k", "v", "output", "norm")]
    assert types == ["Q8_0", "Q5_1", "Q6_K", "Q5_0", "F32"]
    assert "1 of the tensors, such as blk.0.attn_output.weight, got a larger type" in output.err
    size, weights = (sum(getattr(t, what) for t in result.tensors.values()) for what in ("nbytes", "numel"))
    assert output.out.split()[-1] == f"{8 * size / weights:.2f}"
    assert 0 < divergence("out.gguf") < 0.02


def test_a_dry_run_writes_nothing(command):
    assert "IQ2_XXS" in command("quantize in.gguf out.gguf IQ2_XXS --dry-run").out
    assert not Path("out.gguf").exists()


@every_device
@pytest.mark.parametrize("recipe", ["Q4_K_M", "IQ2_M", "IQ1_S", "TQ2_0", "NVFP4"])
def test_calibration_beats_an_importance_matrix(command, recipe, device):
    command("imatrix in.gguf -f text.txt -o imatrix.gguf", device=device)
    command(f"quantize in.gguf weighted.gguf {recipe} --imatrix imatrix.gguf", device=device)
    command(f"quantize in.gguf calibrated.gguf {recipe} --calibrate text.txt", device=device)
    weighted = gguf.open("weighted.gguf")
    assert weighted.tensors == gguf.open("calibrated.gguf").tensors
    facts = [
        weighted.metadata[f"quantize.imatrix.{key}"] for key in ("file", "dataset", "entries_count", "chunks_count")
    ]
    assert facts == ["imatrix.gguf", "text.txt", 7, 4]
    assert divergence("calibrated.gguf") < 0.6 * divergence("weighted.gguf")


@every_device
@pytest.mark.parametrize("architecture", SETTINGS)
def test_every_architecture_is_observed_faithfully_and_calibrates(folder, architecture, device):
    path = tiny_model(folder / "tiny.gguf", architecture)
    model = _Meter(torch.device(device)).load(gguf.open(path), len(UNSEEN))
    assert_match(model.logits(observer.run(model, [UNSEEN[::-1], UNSEEN]))[len(UNSEEN) :].cpu(), logits(path))

    exact = {"token_embd": "F32"}
    nybble.quantize_model(path, "plain.gguf", "Q4_0", overrides=exact, device=device)
    nybble.quantize_model(
        path, "calibrated.gguf", "Q4_0", overrides=exact, calibration=CALIBRATION, chunks=2, device=device
    )
    assert divergence("calibrated.gguf", path) < 0.8 * divergence("plain.gguf", path)


def test_a_byte_order_mark_and_crlf_change_nothing(command):
    Path("windows.txt").write_text(CALIBRATION, encoding="utf-8-sig", newline="\r\n")
    for name in ("text", "windows"):
        command(f"quantize in.gguf {name}.gguf Q4_0 --calibrate {name}.txt --chunks 1")
    assert Path("text.gguf").read_bytes() == Path("windows.gguf").read_bytes()


@every_device
def test_experts_that_no_token_reaches(command, folder, device):
    command = partial(command, device=device)
    metadata, arrays = tiny_parts("gpt-oss", settings={"block_count": 1}, optional=["blk.0.ffn_gate_inp.bias"])
    arrays["blk.0.ffn_gate_inp.bias"][:] = [100, -100, 100, -100, -100]
    write_parts(folder / "moe.gguf", metadata, arrays)
    assert "3 tensors have experts that no token reached" in command("imatrix moe.gguf -f text.txt --chunks 1").err
    matrix, name = ImportanceMatrix.read("imatrix.gguf"), "blk.0.ffn_down_exps.weight"
    assert matrix.entries[name].counts.ravel().tolist() == [512, 0, 512, 0, 0]
    columns = matrix.columns(gguf.open("moe.gguf").tensors[name])
    assert (columns[[1, 3, 4]] == 1).all() and (columns[2] == matrix.entries[name].sums[2] / 512).all()

    for option in ("--imatrix imatrix.gguf", "--calibrate text.txt --chunks 1"):
        command(f"quantize moe.gguf out.gguf Q4_0 {option}")
        errors = nybble.open("out.gguf").load(name).dequantize().numpy() - arrays[name]
        assert errors[1].std() < 0.1 * arrays[name].std()


def legacy(name, values, calls=2, trailer=b""):
    return (
        struct.pack(f"<ii{len(name)}sii{len(values)}f", 1, len(name), name.encode(), calls, len(values), *values)
        + trailer
    )


@pytest.mark.parametrize("trailer", [b"", struct.pack("<ii", 7, 4) + b"wiki"])
def test_the_older_dat_form(trailer):
    Path("old.dat").write_bytes(legacy("blk.0.w", [2, 4, 6, 8], trailer=trailer))
    matrix = ImportanceMatrix.read("old.dat")
    assert matrix.columns(gguf.TensorInfo.of("blk.0.w", "F32", (2, 9, 2))).tolist() == [[1, 2], [3, 4]]
    assert (matrix.datasets, matrix.chunk_count) == ((["wiki"], 7) if trailer else ([], 0))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("quantize in.gguf in.gguf Q8_0", "one of the inputs"),
        ("quantize in.gguf link.gguf Q8_0", "one of the inputs"),
        ("quantize in.gguf text.txt Q8_0 --calibrate text.txt", "one of the inputs"),
        ("quantize in.gguf one.dat Q8_0 --imatrix one.dat", "one of the inputs"),
        ("imatrix in.gguf -f text.txt -o in.gguf", "one of the inputs"),
        ("quantize in.gguf absent/out.gguf Q8_0", "no folder"),
        ("quantize in.gguf out.gguf Q4", "no recipe 'Q4'; choose from"),
        ("quantize in.gguf out.gguf IQ2_XS", "needs an importance matrix: give --imatrix"),
        ("quantize in.gguf out.gguf Q2_K_S --imatrix one.dat", "'blk.0.attn_k.weight' would be Q2_K"),
        ("quantize in.gguf out.gguf Q4_0 --imatrix narrow.dat", "another model: it has 64 values"),
        ("quantize in.gguf out.gguf Q4_0 --imatrix deep.gguf", "another model"),
        ("quantize in.gguf out.gguf Q4_0 --imatrix nan.dat", "NaN"),
        ("quantize in.gguf out.gguf Q4_0 --imatrix cut.dat", "truncated"),
        ("quantize in.gguf out.gguf Q4_0 --imatrix q8.gguf", "not an importance matrix"),
        ("quantize deep.gguf out.gguf Q4_0", "no weights"),
        ("quantize q8.gguf out.gguf Q4_0", "--allow-requantize"),
        ("quantize nan.gguf out.gguf Q4_0", "tensor 'blk.1.ffn_up.weight' holds NaN"),
        ("quantize nan.gguf out.gguf Q4_0 --calibrate text.txt --chunks 1", "tensor 'blk.1.ffn_up.weight' holds NaN"),
        ("quantize inf.gguf out.gguf Q4_0", "tensor 'blk.0.attn_norm.weight' holds NaN or infinite"),
        ("quantize inf.gguf out.gguf Q4_0 --calibrate text.txt", "tensor 'blk.0.attn_norm.weight' holds NaN"),
        ("imatrix nan.gguf -f text.txt", "tensor 'blk.1.ffn_up.weight' holds NaN"),
        ("quantize q8nan.gguf out.gguf Q8_0", "tensor 'blk.1.ffn_up.weight' holds NaN"),
        ("quantize q8nan.gguf out.gguf Q4_0 --allow-requantize", "tensor 'blk.1.ffn_up.weight' holds NaN"),
        ("quantize in.gguf out.gguf Q4_0 --tensor-type attn_q", "PATTERN=TYPE"),
        ("quantize in.gguf out.gguf Q4_0 --tensor-type (=Q8_0", "not a regular expression"),
        ("quantize in.gguf out.gguf Q4_0 --tensor-type atn=Q8_0", "matches no tensor"),
        ("quantize in.gguf out.gguf Q4_0 --calibrate short.txt", "has 3 tokens, and one chunk takes 512"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(command, folder, line, cause):
    query = "blk.0.attn_q.weight"
    Path("link.gguf").hardlink_to("in.gguf")
    Path("short.txt").write_text("abc")
    for name, values in {"one": [1] * 256, "narrow": [1] * 64, "nan": [np.nan] * 256}.items():
        Path(f"{name}.dat").write_bytes(legacy(query, values))
    Path("cut.dat").write_bytes(legacy(query, [1] * 256)[:-1])
    entry = Entry(np.ones((1, 256), np.float32), np.ones((1, 1), np.float32))
    ImportanceMatrix({query: entry, "blk.9.attn_q.weight": entry}, ["text"], 1, 512).write("deep.gguf")
    tiny_model(folder / "q8.gguf", type="Q8_0")
    q8 = gguf.open("q8.gguf")
    blocks = {name: q8.data(name).copy() for name in q8.tensors}
    blocks["blk.1.ffn_up.weight"][-1, :2] = np.float16([np.inf]).view(np.uint8)
    gguf.write("q8nan.gguf", q8.metadata, list(q8.tensors.values()), blocks.values())
    for value, name in ((np.nan, "blk.1.ffn_up.weight"), (np.inf, "blk.0.attn_norm.weight")):
        metadata, arrays = tiny_parts()
        arrays[name].flat[-1] = value
        write_parts(folder / f"{value}.gguf", metadata, arrays)

    before = {path: path.read_bytes() for path in folder.iterdir()}
    (message,) = [line for line in command(line, status=1).err.splitlines() if not line.endswith("...")]
    assert cause in message
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("threads", [1, 5])
def test_threads_change_nothing_and_the_cpu_needs_no_pytorch(command, threads):
    script = "import sys, nybble.cli\ntry: nybble.cli.main()\nfinally: assert 'torch' not in sys.modules"
    line = f"quantize in.gguf out.gguf Q4_K_M --device cpu -t {threads}"
    subprocess.run([sys.executable, "-c", script, *line.split()], check=True)
    command("quantize in.gguf expected.gguf Q4_K_M -t 2")
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_largest_tensor_and_not_the_model_or_the_threads():
    def peak_bytes(rows):
        tensors = [gguf.TensorInfo.of(f"blk.{index}.ffn_up.weight", "F16", (rows, 1024)) for index in range(16)]
        gguf.write("deep.gguf", {}, tensors, (np.ones(tensor.shape, np.float16) for tensor in tensors))
        script = (
            "import nybble; nybble.quantize_model('deep.gguf', 'out.gguf', 'Q8_0', device='cpu', threads=32)\n"
            "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
        )
        return 1024 * int(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)

    peak_bytes(2)  # compiles
    assert peak_bytes(4096) - peak_bytes(2) < 3 * 4096 * 1024 * 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_output_and_nothing_else(command, folder, monkeypatch, request, number):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    Path("out.gguf").write_text("old")
    before = set(folder.iterdir())
    monkeypatch.setattr(gguf.File, "release", lambda *_: signal.raise_signal(number))
    command("quantize in.gguf out.gguf Q4_0", status=128 + number)
    assert (set(folder.iterdir()), Path("out.gguf").read_text()) == (before, "old")


def test_a_checkpoint_gives_what_its_gguf_file_gives(command, folder, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE", str(folder / "cache"))
    random_model("mixtral").bfloat16().save_pretrained("checkpoint")
    convert("checkpoint", "converted.gguf", "F32")
    command("quantize converted.gguf expected.gguf Q5_1")
    command("quantize checkpoint direct.gguf Q5_1")
    expected = gguf.open("expected.gguf")
    for file in (gguf.open("direct.gguf"), open_model("checkpoint:q5_1")):
        assert file.tensors == expected.tensors
        assert all(np.array_equal(file.data(name), expected.data(name)) for name in file.tensors)


def test_requantising_on_request(command, folder):
    tiny_model(folder / "q8.gguf", type="Q8_0")
    command("quantize q8.gguf out.gguf F32 --allow-requantize")
    assert_match(logits("out.gguf"), logits("q8.gguf"))


@needs_llama_cpp
@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q8_0", "Q2_K", "IQ3_XXS", "IQ1_M", "Q2_0"])
def test_llama_cpp_runs_the_output(command, recipe):
    command(f"quantize in.gguf out.gguf {recipe} --calibrate text.txt --chunks 1")
    theirs, ours = torch.from_numpy(llama_cpp_logits("out.gguf", UNSEEN)), logits("out.gguf")
    assert (theirs - ours).square().sum() < 2e-3 * ours.square().sum()  # it rounds the activations to 8 bits


@needs_llama_cpp
def test_importance_files_pass_between_nybble_and_llama_cpp(command, folder):
    def llama(line):
        program, *arguments = line.split()
        subprocess.run(
            [Path(os.environ["NYBBLE_LLAMA_CPP_BIN"]) / program, *arguments], check=True, capture_output=True
        )

    tiny_model(folder / "moe.gguf", "qwen3moe")
    command("imatrix moe.gguf -f text.txt -o ours.gguf")
    llama("llama-quantize --imatrix ours.gguf moe.gguf out.gguf Q4_0 1")
    assert gguf.open("out.gguf").metadata["quantize.imatrix.entries_count"] == 16

    ours, tensors = ImportanceMatrix.read("ours.gguf"), gguf.open("moe.gguf").tensors
    for form in ("gguf", "dat"):
        llama(f"llama-imatrix -m moe.gguf -f text.txt -c 512 -t 1 --no-ppl --output-format {form} -o theirs.{form}")
        theirs = ImportanceMatrix.read(f"theirs.{form}")
        assert theirs.entries.keys() == ours.entries.keys()
        for name in ours.entries:
            np.testing.assert_allclose(ours.columns(tensors[name]), theirs.columns(tensors[name]), rtol=0.05)
