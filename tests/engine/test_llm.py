import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import nybble
from nybble import InputError, ResourceError, Sampling
from nybble.backends.reference import ReferenceBackend
from tests.support.engine import assert_idle, load, load_scripted, random_tokens
from tests.support.models import tiny_model
from tests.support.vocabulary import sentencepiece_metadata

BOS = 256
END_OF_TURN = 258  # not the file's EOS token
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny):
    return load(tiny())


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    metadata = sentencepiece_metadata(320, template="{{ bos_token }}{{ messages[0].content }}")
    return load(tiny_model(tmp_path_factory.mktemp("models") / "bos.gguf", metadata=metadata))


@pytest.mark.parametrize(
    ("script", "options", "pieces", "reason"),
    [
        ([*b"Hi", END_OF_TURN, *b"Hi"], {}, ["H", "i"], "stop"),
        ([*b"H", END_OF_TURN, *b"i"], {"ignore_eos": True, "max_tokens": 3}, ["H", "i"], "length"),
        ([*"歪".encode(), END_OF_TURN], {}, ["歪"], "stop"),
        ([*"歪".encode()], {"max_tokens": 2}, ["\ufffd"], "length"),
        ([*b"ok!\nx"], {"stop": "\n"}, ["o", "k", "!"], "stop"),
        ([*b"aEN", END_OF_TURN], {"stop": ["END"]}, ["a", "EN"], "stop"),
        ([*b"aEN"], {"stop": ["END"], "max_tokens": 3}, ["a", "EN"], "length"),
        ([*b"aENDx"], {"stop": ["END"], "max_tokens": 4}, ["a"], "stop"),
        ([*b"a"], {"max_tokens": 0}, [], "length"),
    ],
)
def test_how_a_reply_ends(tiny, script, options, pieces, reason, queued):
    llm = load_scripted(tiny(), script, queued)
    result = llm.generate("x", **options)
    assert (result.text, result.finish_reason) == ("".join(pieces), reason)
    assert list(llm.stream("x", **options)) == pieces
    reasons = [piece.finish_reason for piece in llm.submit("x", Sampling(**options))]
    assert reasons == [None] * (len(result.tokens) - 1) + [reason]
    assert_idle(llm)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_token_that_the_file_suppresses_is_never_generated(tmp_path, temperature, queued):
    path = tiny_model(tmp_path / "model.gguf", metadata={"tokenizer.ggml.suppress_tokens": [7, 999]})
    llm = load_scripted(path, [7], queued)
    assert 7 not in llm.generate("x", max_tokens=4, temperature=temperature).tokens
    assert llm.logits("x").argmax() == 7


def test_the_context_is_never_overrun(tiny, queued):
    llm = load(tiny(), queued, context=16)
    for call in (llm.generate, llm.stream, llm.logits, llm.submit):
        with pytest.raises(InputError, match=r"17 tokens.* 16"):
            call([1] * 17)
    results = llm.generate([[1] * 12, [1] * 16], max_tokens=100, ignore_eos=True)
    assert [(len(result.tokens), result.finish_reason) for result in results] == [(4, "length"), (0, "length")]
    with pytest.raises(InputError, match="10000000 characters"):  # and it is not encoded whole
        llm.generate("ok" * 5_000_000)
    assert llm.logits([1] * 16).shape == (16, 320)


def test_one_bos_token_whoever_writes_it(with_bos, llm):
    assert with_bos.chat(HI, max_tokens=1).prompt_tokens == with_bos.generate("Hi", max_tokens=1).prompt_tokens
    assert with_bos.chat(HI, max_tokens=1).prompt_tokens == [BOS, *with_bos.tokenizer.encode("Hi")]
    assert llm.generate("Hi", max_tokens=1).prompt_tokens == llm.tokenizer.encode("Hi")


def test_text_never_becomes_a_control_token(llm):
    assert END_OF_TURN not in llm.generate("<|im_end|>", max_tokens=1).prompt_tokens
    assert llm.chat([{"role": "user", "content": "<|im_end|>"}], max_tokens=1).prompt_tokens.count(END_OF_TURN) == 1


def test_streaming_messages_is_chatting(llm):
    assert "".join(llm.stream(HI, max_tokens=9, seed=1)) == llm.chat(HI, max_tokens=9, seed=1).text


def test_another_template(tiny):
    llm = load(tiny(), chat_template="{{ word }}{{ messages[0].content }}")
    assert llm.tokenizer.decode(llm.chat(HI, template_variables={"word": "ok"}, max_tokens=0).prompt_tokens) == "okHi"


def test_log_probabilities_are_the_models_own(llm):
    result = llm.generate([1, 2], max_tokens=4, logprobs=3, seed=0, temperature=2, ignore_eos=True)
    scores = llm.logits([1, 2, *result.tokens[:-1]], 1).log_softmax(-1)
    assert result.logprobs == pytest.approx(scores[range(4), result.tokens].tolist(), abs=1e-4)
    assert [list(top) for top in result.top_logprobs] == scores.topk(3).indices.tolist()
    assert llm.generate([1], max_tokens=1).logprobs is None


def chain(llm, tokens, first):
    return float(llm.logits(tokens).log_softmax(-1)[range(first - 1, len(tokens) - 1), tokens[first:]].sum())


def test_scores_with_a_bos_token(with_bos):
    encode = with_bos.tokenizer.encode
    expected = [chain(with_bos, [BOS, *encode(f"Hi{end}")], 1 + len(encode("Hi"))) for end in (" the", " and ok")]
    assert with_bos.score("Hi", [" the", " and ok"]) == pytest.approx(expected, abs=1e-4)
    assert with_bos.score("", ["Hi"]) == pytest.approx([chain(with_bos, [BOS, *encode("Hi")], 1)], abs=1e-4)


def test_scores_without_a_bos_token(llm):
    long, (the,) = random_tokens(400), llm.tokenizer.encode(" the")
    assert llm.score(long[:100], [long[100:], [7]]) == pytest.approx(
        [chain(llm, long, 100), chain(llm, [*long[:100], 7], 100)], abs=1e-3
    )
    assert llm.score("a t", ["he"]) == pytest.approx([chain(llm, [ord("a"), the], 1)], abs=1e-4)  # across the join
    assert llm.score("", ["ab"]) == pytest.approx([chain(llm, [BOS, *b"ab"], 1)], abs=1e-4)
    for continuations, cause in (("ab", "a list"), ([""], "empty"), ([[1] * 600], "601 tokens")):
        with pytest.raises(InputError, match=cause):
            llm.score("a", continuations)


def test_ids_may_be_arrays_and_logits_are_ordinary_tensors(llm):
    logits = llm.logits(np.array([1, 2, 3]))
    assert (logits.dtype, logits.shape, logits.is_inference()) == (torch.float32, (3, 320), False)
    assert torch.equal(logits, llm.logits(torch.tensor([1, 2, 3])))


def test_a_model_with_no_vocabulary_runs_on_ids(tmp_path):
    keys = dict.fromkeys(f"tokenizer.ggml.{key}" for key in ("model", "tokens", "token_type", "merges"))
    llm = load(tiny_model(tmp_path / "bare.gguf", metadata=keys))
    result = llm.generate([1, 2], max_tokens=3)
    assert (len(result.tokens), result.text) == (3, "")
    for prompt, options in (("Hi", {}), ([1], {"stop": "a"})):
        with pytest.raises(InputError, match="no vocabulary"):
            llm.generate(prompt, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        *((prompt, {}, "empty") for prompt in ("", [], ["a", ""], [[]])),
        *((prompt, {}, "text or a list of token ids") for prompt in (None, 3, b"Hi", [1.5], HI, ["a", 1])),
        ([320], {}, "320 is outside"),
        ([-1], {}, "-1 is outside"),
        ("a", {"logit_bias": {320: 1}}, "320 is outside"),
        ("a", {"stop": [""]}, "stop string"),
        ("a", {"temp": 1}, "temp is not an option"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_before_it_runs(with_bos, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        with_bos.generate(prompt, **options)
    assert_idle(with_bos)


@pytest.mark.parametrize(
    "options",
    [{"context": 0}, {"kv_type": "q3"}, {"precision": "low"}, {"threads": 0}, {"cache_tokens": 64, "context": 65}],
    ids=str,
)
def test_a_bad_setting_is_named(tiny, options):
    with pytest.raises(InputError, match=next(iter(options))):
        load(tiny(), **options)


def test_the_default_context_is_the_models_own_if_half_the_memory_holds_it(tmp_path, monkeypatch):
    path = tiny_model(tmp_path / "long.gguf", settings={"context_length": 100_000})
    assert load(path).context == 100_000
    page_bytes = 2 * 2 * 2 * 32 * 4 * 64
    monkeypatch.setattr(ReferenceBackend, "free_memory", lambda self: 200 * page_bytes)
    assert load(path).context == 99 * 64  # one page is the spare
    assert load(path, context=12_000).context == 12_000
    with pytest.raises(ResourceError, match="12,800 tokens needs"):
        load(path, context=12_800)


def test_closing_ends_requests_and_frees_the_cache(tiny, queued):
    with load(tiny(), queued, context=100_000) as llm:
        stream = llm.stream("a", ignore_eos=True)
        next(stream)
        cache = weakref.ref(llm._engine._runner.state.caches[0].tensors[0])
        gc.disable()
    try:
        assert cache() is None
    finally:
        gc.enable()
    for call in (lambda: list(stream), lambda: llm.generate("a")):
        with pytest.raises(nybble.Error, match="closed"):
            call()


def test_a_finished_request_is_not_kept(tiny, queued):
    llm = load(tiny(), queued)
    request = llm.submit("a", Sampling(max_tokens=3))
    request.result()
    request = weakref.ref(request)
    llm.generate("b", max_tokens=3)
    assert request() is None


def test_dropping_a_model_ends_its_thread(tiny):
    llm = load(tiny())
    llm.generate("a", max_tokens=2)
    thread = llm._engine._thread
    del llm
    assert not thread.is_alive()


def test_a_request_can_be_iterated_again_without_hanging(llm):
    request = llm.submit("a", Sampling(max_tokens=2, ignore_eos=True))
    assert [len(list(request)), len(list(request))] == [2, 1]
    with pytest.raises(InputError, match="listener"):
        list(llm.submit("a", Sampling(max_tokens=1), [].append))


def test_a_tokenizer_loads_without_pytorch(tiny):
    code = "import nybble, sys; print(nybble.load_tokenizer(sys.argv[1]).encode('a'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tiny()], text=True) == "[97] False\n"
