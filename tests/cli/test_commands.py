import io
import json
import math
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import nybble
from nybble import gguf
from nybble.cli import main
from tests.support.engine import load_scripted
from tests.support.models import SETTINGS, tiny_model, tiny_parts, write_parts
from tests.support.vocabulary import sentencepiece_metadata

TEXT = "Hi the user and\nthe assistant, ok\n" * 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf", metadata=sentencepiece_metadata(320))


@pytest.fixture(scope="module")
def llm(model):
    return nybble.load(model, "reference")


@pytest.fixture
def command(capsys):
    def call(*words, status=0):
        with pytest.raises(SystemExit) as ending:
            main([*map(str, words), *(["--device", "reference"] if len(words) > 1 else [])])
        assert (ending.value.code or 0) == status
        return capsys.readouterr()

    return call


def test_help_loads_nothing_slow():
    code = "import sys, atexit, nybble.cli; atexit.register(lambda: print(*sys.modules)); nybble.cli.main([])"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"run", "bench", "perplexity", "inspect", "devices"} <= set(words)
    assert not {"torch", "numba", "triton", "numpy", "fastapi", "tokenizers"} & set(words)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run text", "not a GGUF file"),
        ("serve text", "not a GGUF file"),
        ("bench mamba.gguf", "'mamba' is not supported"),
        ("perplexity unused.gguf -f text", "'blk.9.extra.weight' would be left unused"),
        ("run MODEL -p abcdefgh --raw -c 4", "9 tokens, and the context holds 4"),
        ("run MODEL -f long", "2658 tokens, and the context holds 512"),
        ("serve MODEL -c 2000000000 --device cpu", "GB free"),
        ("run huge.gguf -p Hi --device cpu", "too little memory on cpu"),
    ],
)
def test_bad_input_is_refused_before_pytorch_loads(model, line, cause, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    (tmp_path / "long").write_text(TEXT * 20)
    gguf.write(tmp_path / "mamba.gguf", {"general.architecture": "mamba"}, [], iter([]))
    metadata, arrays = tiny_parts("gemma4")
    write_parts(tmp_path / "unused.gguf", metadata, arrays | {"blk.9.extra.weight": np.zeros(4, np.float32)})
    tiny_model(tmp_path / "huge.gguf")
    code = "import sys, atexit, nybble.cli; atexit.register(lambda: print('torch' in sys.modules)); nybble.cli.main()"
    if "huge" in line:
        code = f"import psutil, types; psutil.virtual_memory = lambda: types.SimpleNamespace(available=100); {code}"
    words = [model if word == "MODEL" else word for word in line.split()]
    result = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "False\n", 1)
    assert cause in result.stderr


def test_every_architecture_is_surveyed_without_pytorch(tmp_path):
    paths = [tiny_model(tmp_path / f"{name}.gguf", name) for name in SETTINGS]
    code = "import sys; sys.modules['torch'] = None; from nybble.loading import Header; [*map(Header, sys.argv[1:])]"
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_run_prints_the_reply_alone(command, model, llm, tmp_path):
    output = command("run", model, "-p", "Hi", "-n", 9, "--temp", 0)
    assert output.out == llm.chat([{"role": "user", "content": "Hi"}], max_tokens=9, temperature=0).text + "\n"
    assert "tokens/s" in output.err
    (tmp_path / "prompt").write_text("Hi \n\n")
    assert command("run", model, "-f", tmp_path / "prompt", "-n", 9, "--temp", 0).out == output.out
    (tmp_path / "prompt").write_bytes("\ufeffHi\r\nok\r\n".encode())
    output = command("run", model, "-f", tmp_path / "prompt", "-n", 9, "--seed", 3, "--raw")
    assert output.out == llm.generate("Hi\nok", max_tokens=9, seed=3).text + "\n"


def test_a_conversation_keeps_its_history(command, model, llm, monkeypatch):
    messages, expected = [{"role": "system", "content": "and"}], ""
    for turn in ("Hi", "ok"):
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": llm.chat(messages, max_tokens=5, temperature=0).text})
        expected += messages[-1]["content"] + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffHi\r\n\r\nok\r\n"))
    assert command("run", model, "-sys", "and", "-n", 5, "--temp", 0).out == expected


def test_a_reply_cannot_drive_the_terminal_and_a_full_context_is_reported(command, tmp_path, monkeypatch):
    scripted = load_scripted(tiny_model(tmp_path / "model.gguf"), [*b"\x1b[2J\n"], context=6)
    monkeypatch.setattr(nybble, "load", lambda *_, **__: scripted, raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output = command("run", tmp_path / "model.gguf", "-p", "x", "--raw")
    assert output.out == "\\x1b[2J\n\n"
    assert "context of 6 tokens is full" in output.err


def test_ctrl_c_leaves_quietly(tmp_path):
    words = ["run", tiny_model(tmp_path / "model.gguf"), "--device", "reference", "-n", "3"]
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "nybble", *words], preexec_fn=interruptible, **pipes) as process:
        process.stdin.write(b"Hi\n")
        process.stdin.flush()
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert b"Traceback" not in process.stderr.read()


def set_clock(monkeypatch, reading):
    """Makes bench's time a function of the sizes of all steps so far."""
    steps, hidden = [], nybble.models.Model.hidden
    monkeypatch.setattr(nybble.models.Model, "hidden", lambda *given: steps.append(len(given[1])) or hidden(*given))
    monkeypatch.setattr("nybble.cli.bench.time", type("Clock", (), {"perf_counter": lambda: reading(steps)}))


def test_bench_runs_every_combination(command, model, monkeypatch):
    set_clock(monkeypatch, sum)
    output = command("bench", model, "-p", "200", "-n", "0,2", "-d", "0,5", "--parallel", "1,3", "-r", 1, "--json")
    rows = json.loads(output.out)
    assert [row["test"] for row in rows] == ["pp200", "tg2", "tg2x3", "pp200@5", "tg2@5", "tg2@5x3"]
    assert all(row["tokens_per_second"] == 1 for row in rows)
    assert "reference" in output.err


def test_bench_times_a_prompt_without_its_depth(command, model, monkeypatch):
    set_clock(monkeypatch, len)
    [row] = json.loads(command("bench", model, "-p", 20, "-n", 0, "-d", 128, "-r", 2, "--json").out)
    assert row["samples"] == [20, 20]


def test_bench_counts_only_the_steps_in_which_every_sequence_generates(command, model, monkeypatch):
    set_clock(monkeypatch, len)
    rows = json.loads(command("bench", model, "-p", 20, "-n", 4, "--parallel", "1,5", "-r", 1, "--json").out)
    assert [row["tokens_per_second"] for row in rows] == [20, 1, 5]


def test_perplexity_scores_the_second_half_of_chunks_that_start_with_bos(command, model, llm, tmp_path):
    tokens, total = llm.tokenizer.encode(TEXT, bos=True), 0
    for start in (0, 16):
        chunk = [llm.tokenizer.bos_id, *tokens[start + 1 : start + 16]]
        total -= llm.logits(chunk).log_softmax(-1)[range(8, 15), chunk[9:]].sum()
    (tmp_path / "text").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode())
    result = json.loads(command("perplexity", model, "-f", tmp_path / "text", "-c", 16, "--chunks", 2, "--json").out)
    assert (result["perplexity"], result["tokens"]) == (pytest.approx(math.exp(total / 14), rel=1e-4), 14)


def test_kl_divergence_is_from_the_base(command, model, llm, tmp_path):
    base = tiny_model(tmp_path / "base.gguf", metadata=sentencepiece_metadata(320), seed=1)
    tokens = llm.tokenizer.encode(TEXT, bos=True)[:15]
    truth, ours = (each.logits(tokens, 8).softmax(-1) for each in (nybble.load(base, "reference"), llm))
    (tmp_path / "text").write_text(TEXT)
    words = ["perplexity", model, "-f", tmp_path / "text", "-c", 16, "--chunks", 1, "--base"]
    expected = float((truth * (truth / ours).log()).sum(-1).mean())
    assert json.loads(command(*words, base, "--json").out)["kl"] == pytest.approx(expected, rel=1e-4)
    assert "divergence 0.000000" in command(*words, model).out
    assert "another vocabulary" in command(*words, tiny_model(tmp_path / "other.gguf"), status=1).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run missing.gguf -p Hi", "missing.gguf: no such file"),
        ("run \x1b[31m.gguf -p Hi", "\\x1b[31m.gguf"),
        ("run text -p Hi", "text"),
        ("run MODEL --prompt=", "the prompt is empty"),
        ("run MODEL -p Hi --temp -1", "temperature"),
        ("run MODEL -p Hi -n many", "-n"),
        ("run MODEL -p Hi -ctk q3", "q3"),
        ("run MODEL --fast", "--fast"),
        ("walk", "walk"),
        ("bench MODEL -p 1,x", "-p is '1,x'"),
        ("bench MODEL -p 0 -n 0", "nothing to time"),
        ("perplexity MODEL -f absent", "absent: No such file"),
        ("perplexity MODEL -f wide", "not UTF-8"),
        ("perplexity MODEL -f text", "one chunk takes 512"),
    ],
)
def test_a_failure_is_one_line(command, model, line, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    (tmp_path / "wide").write_text(TEXT, "utf-16")
    output = command(*(model if word == "MODEL" else word for word in line.split(" ")), status=1)
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert cause in output.err
