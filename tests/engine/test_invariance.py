"""On tuned kernels, a request's results are the same bits whatever else the engine does."""

import pytest
import torch

import nybble
from nybble import backends
from nybble.engine.speculation import Drafter
from tests.support.engine import load, random_tokens
from tests.support.models import tiny_model

DEVICES = [str(device) for device in backends.available()]
PROMPT = random_tokens(150)
SAMPLED = {"max_tokens": 20, "seed": 1, "ignore_eos": True}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "kv_type"), [("llama", "f16"), ("gpt-oss", "q8_0"), ("qwen35", "f16")])
@pytest.mark.parametrize("options", [{}, {"logprobs": 3, "repeat_penalty": 1.2}], ids=["plain", "revised"])
def test_alone_in_a_batch_in_chunks_reused_and_drafted(tmp_path, device, architecture, kv_type, options, monkeypatch):
    path = tiny_model(tmp_path / "model.gguf", architecture, type="Q8_0")

    def tuned(**settings):
        return nybble.load(path, device, kv_type=kv_type, deterministic=True, **{"speculate": False} | settings)

    def reply(llm, company=()):
        result = llm.generate([*company, PROMPT], **options, **SAMPLED)[-1]
        return result.tokens, result.logprobs, result.top_logprobs

    llm = tuned()
    alone = reply(llm)
    assert reply(llm) == alone
    assert llm.stats().cached_tokens == (128 if architecture == "qwen35" else 149)

    crowded = tuned(context=192, cache_tokens=640)
    assert reply(crowded, [random_tokens(50 + seed, seed + 1) for seed in range(7)]) == alone
    assert crowded.stats().preemptions

    for chunked in (tuned(chunk=1), tuned(chunk=7)):
        assert reply(chunked) == alone
        assert torch.equal(chunked.logits(PROMPT), llm.logits(PROMPT))

    truth = PROMPT + alone[0]
    monkeypatch.setattr(Drafter, "propose", lambda self: (*truth[len(self._tokens) :][:4], 255))
    drafting = tuned(speculate=True)
    assert reply(drafting) == alone
    assert drafting.stats().accepted_tokens


@pytest.mark.parametrize("device", [*DEVICES, None])  # None: a GPU's way of running, on the CPU
def test_a_seeded_request_ignores_its_company(tiny, device):
    llm = nybble.load(tiny(), device, deterministic=True) if device else load(tiny(), queued=True)
    prompt = random_tokens(9)
    kinds = [{}, {"top_k": 0}, {"top_k": 0, "top_p": 1}, {"top_k": 200}, {"temperature": 0}, {"logprobs": 1}]
    samplings = [nybble.Sampling(max_tokens=12, seed=7, ignore_eos=True, **kind) for kind in kinds]
    alone = [llm.submit(prompt, sampling).result().tokens for sampling in samplings]
    together = [llm.submit(prompt, sampling) for sampling in samplings]
    assert [request.result().tokens for request in together] == alone
    assert llm.generate(prompt, max_tokens=12, seed=8, ignore_eos=True).tokens != alone[0]
