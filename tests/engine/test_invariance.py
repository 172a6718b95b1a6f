"""On tuned kernels, a request's results are the same bits whatever else the engine does."""

import pytest
import torch

import nybble
from nybble import backends
from nybble.engine.speculation import Drafter
from tests.support.engine import random_tokens
from tests.support.models import tiny_model

PROMPT = random_tokens(140)
SAMPLED = {"max_tokens": 20, "seed": 1, "ignore_eos": True}


@pytest.mark.parametrize("device", [str(device) for device in backends.available()])
@pytest.mark.parametrize(("architecture", "kv_type"), [("llama", "f16"), ("gpt-oss", "q8_0"), ("qwen35", "f16")])
@pytest.mark.parametrize("logprobs", [None, 3])  # on a GPU, picked on the device and on the host
def test_alone_in_a_batch_in_chunks_reused_and_drafted(tmp_path, device, architecture, kv_type, logprobs, monkeypatch):
    path = tiny_model(tmp_path / "model.gguf", architecture, type="Q8_0")

    def load(**options):
        return nybble.load(path, device, kv_type=kv_type, deterministic=True, **{"speculate": False} | options)

    def reply(llm, company=()):
        result = llm.generate([*company, PROMPT], logprobs=logprobs, **SAMPLED)[-1]
        return result.tokens, result.logprobs, result.top_logprobs

    llm = load()
    alone = reply(llm)
    assert reply(llm) == alone
    assert llm.stats().cached_tokens == 128

    crowded = load(context=192, cache_tokens=640)
    assert reply(crowded, [random_tokens(50 + seed, seed + 1) for seed in range(7)]) == alone
    assert crowded.stats().preemptions

    for chunked in (load(chunk=1), load(chunk=7)):
        assert reply(chunked) == alone
        assert torch.equal(chunked.logits(PROMPT), llm.logits(PROMPT))

    truth = PROMPT + alone[0]
    monkeypatch.setattr(Drafter, "propose", lambda self: (*truth[len(self._tokens) :][:4], 255))
    drafting = load(speculate=True)
    assert reply(drafting) == alone
    assert drafting.stats().accepted_tokens
