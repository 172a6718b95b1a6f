"""The ranks' parts of a model, run on threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import numpy as np
import pytest

import nybble
from nybble import backends, gguf, models
from nybble.devices.cuts import cut
from nybble.interop.adapters import read_adapter
from nybble.models.plan import excerpts
from nybble.models.reader import Reader
from tests.support.engine import random_tokens
from tests.support.models import assert_match, run, tiny_model

REFERENCE = backends.resolve("reference")
TOKENS = random_tokens(40)
WIDE = {"embedding_length": 256, "feed_forward_length": 1280, "attention.head_count": 24, "attention.head_count_kv": 6}


def shared_logits(file, ranks, deltas=None):
    shares, barrier = [None] * ranks, Barrier(ranks, timeout=60)

    def total(rank, backend, share):
        shares[rank] = share
        barrier.wait()
        result = sum(shares)
        barrier.wait()
        return result

    def logits(rank):
        plan = cut(models.outline(file).build(), rank, ranks, partial(total, rank))
        return run(Reader(file, REFERENCE, deltas, lambda _: None).model(plan), TOKENS, 25)

    with ThreadPoolExecutor(ranks) as pool:
        return [*pool.map(logits, range(ranks))][0]  # noqa: RUF015 (the others' errors count too)


def test_every_architecture_gives_the_logits_of_the_whole(adapted):
    file = gguf.open(adapted[0])
    for ranks, deltas in ((3, {}), (2, read_adapter(adapted[1], file))):
        assert_match(shared_logits(file, ranks, deltas), run(models.load(file, REFERENCE, deltas=deltas), TOKENS))


@pytest.mark.parametrize("type", ["Q4_K", "Q5_0", "IQ2_XXS"])
def test_quantised_columns_are_cut_between_blocks(tmp_path, type):
    file = gguf.open(tiny_model(tmp_path / "m.gguf", type=type, settings=WIDE))
    assert_match(shared_logits(file, 2), run(models.load(file, REFERENCE), TOKENS))


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_each_weight_is_one_ranks_alone(tmp_path, architecture):
    settings = WIDE | ({"expert_feed_forward_length": 256} if "moe" in architecture else {})
    whole = models.survey(gguf.open(tiny_model(tmp_path / "m.gguf", architecture, type="Q4_K", settings=settings)))[0]
    readers = {part.names: np.zeros(part.shape, np.int8) for part in excerpts(whole)}
    for rank in range(3):
        for part in excerpts(cut(whole, rank, 3)):
            readers[part.names][np.ix_(*part.kept)] += 1
    for (name, *_), counts in readers.items():
        own = counts[1:] if name == "token_embd.weight" else counts  # followers hold one row, as a stand-in
        assert (own == (3 if "gate_inp" in name else 1)).all(), name


@pytest.mark.parametrize(
    ("architecture", "type", "settings", "message"),
    [
        ("llama", "F32", {}, "among 4 ranks, but at most 2: it has 2 KV heads in a layer$"),
        ("llama", "Q4_K", WIDE, "at most 3: it has 6 KV heads in a layer, and Q4_K blocks keep them together in 2s"),
        ("llama", "Q8_0", {"attention.head_count_kv": 6}, "at most 3: it has 96 feed-forward columns.* in 32s"),
        ("qwen3moe", "F32", {"attention.head_count_kv": 6, "expert_count": 3}, "at most 3: it has 3 experts"),
        ("qwen35", "F32", {"attention.head_count_kv": 6}, "at most 2: it has 2 recurrent key heads"),
    ],
)
def test_too_many_ranks_are_refused_with_the_numbers(tmp_path, monkeypatch, architecture, type, settings, message):
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("a rank was started"))
    with pytest.raises(nybble.InputError, match=message):
        nybble.load(tiny_model(tmp_path / "m.gguf", architecture, type=type, settings=settings), tensor_parallel=4)
