"""On a queued device, edits and log-probabilities follow the step, and give what the host would."""

import math

import pytest
import torch

import nybble
from nybble import Sampling
from nybble.engine import edits
from nybble.engine.grammar import Constraint
from tests.support.engine import assert_idle, load, load_edited, random_tokens
from tests.support.kernels import needs_card
from tests.support.models import tiny_model

KINDS = [
    {},
    {"repeat_penalty": 1.5, "repeat_last_n": 5, "logprobs": 0},
    {"presence_penalty": -3, "frequency_penalty": 1, "temperature": 0},
    {"logit_bias": {7: 4, 8: -math.inf}, "repeat_penalty": 0.7, "frequency_penalty": 0.5},
    {"logprobs": 20},
    {"regex": "[a-f]{3}-[0-9]{4}", "logprobs": 2},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 2}, "frequency_penalty": 0.1},
]


def together(llm, kinds):
    samplings = [Sampling(max_tokens=14, seed=seed, **kind) for seed, kind in enumerate(kinds)]
    return [llm.submit(random_tokens(3 + seed, seed), sampling) for seed, sampling in enumerate(samplings)]


@pytest.mark.parametrize("device", ["replaying", "reference", pytest.param("cuda", marks=needs_card)])
def test_a_mixed_batch_gives_what_the_host_gives(tiny, device):
    """The reference replays nothing, so its logits lie elsewhere after each step."""
    llm = load(tiny(), queued=True, **{} if device == "replaying" else {"device": device, "precision": "f32"})
    host = load(tiny())
    for request, on_host in zip(together(llm, KINDS), together(host, KINDS), strict=True):
        result, expected = request.result(), on_host.result()
        assert result.tokens == expected.tokens
        assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        for top, expected_top in zip(result.top_logprobs or [], expected.top_logprobs or [], strict=True):
            assert (top, list(top)) == (pytest.approx(expected_top, abs=1e-3), list(expected_top))


def test_the_next_step_is_launched_before_the_last_is_read(tiny):
    llm = load(tiny(), queued=True, speculate=False)
    llm.generate([1], max_tokens=6, regex="[a-f]{40}", frequency_penalty=1)
    events = " ".join(event for event in llm.backend.log if event != "upload")
    # Each turn is a step, a wait for the one before, and the second pick, which is recorded a turn later than the step.
    assert events == "record wait " + "replay wait record " + "replay wait replay " * 3 + "wait"


@pytest.mark.parametrize(
    ("broken", "failing"), [((Constraint, "allowed"), {5, 6}), ((edits, "apply"), {1, 2, 3, 5, 6})]
)
def test_a_failing_revision_spares_plain_requests(tiny, broken, failing, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    llm = load(tiny(), queued=True)
    kinds = [{} if index == 4 else kind for index, kind in enumerate(KINDS)]
    expected = [request.result().tokens for request in together(llm, kinds)]
    monkeypatch.setattr(*broken, fail)
    for index, request in enumerate(together(llm, kinds)):
        if index in failing:
            with pytest.raises(nybble.ResourceError, match="no room"):
                request.result()
        else:
            assert request.result().tokens == expected[index]
    assert_idle(llm)


def test_leaving_no_token_is_an_error(tiny, queued):
    llm = load(tiny(), queued)
    with pytest.raises(nybble.InputError, match="no token to pick"):
        llm.generate([1], logit_bias=dict.fromkeys(range(llm.vocabulary_size), -math.inf))


@pytest.mark.parametrize("options", [{"regex": "abc"}, {"logprobs": 1}], ids=str)
def test_a_forbidden_tokens_nan_is_noticed(tmp_path, options, queued):
    path = tiny_model(tmp_path / "model.gguf", metadata={"tokenizer.ggml.suppress_tokens": [17]})
    token = torch.tensor(18 if "regex" in options else 17)
    llm = load_edited(path, lambda logits, *_: logits.index_fill_(1, token, torch.nan), queued)
    with pytest.raises(nybble.Error, match="NaN or infinite"):
        llm.generate([1], max_tokens=3, **options)
