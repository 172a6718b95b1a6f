"""Whatever the schedule, a request gets the tokens that the model gives with no engine."""

import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nybble
from nybble import backends, gguf, models
from nybble.engine.options import Sampling
from nybble.engine.speculation import Drafter
from tests.support.engine import assert_idle, load, load_edited, random_tokens
from tests.support.models import assert_match, run

GREEDY = {"temperature": 0, "ignore_eos": True}
every_kind = pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])  # full, sliding and recurrent


def plain_logits(path, tokens):
    return run(models.load(gguf.open(path), backends.resolve("reference")), tokens)


def assert_greedy(path, result):
    logits = plain_logits(path, result.prompt_tokens + result.tokens[:-1])
    assert result.tokens == logits[len(result.prompt_tokens) - 1 :].argmax(-1).tolist()


@every_kind
@pytest.mark.parametrize("chunk", [7, 512])
def test_a_batch_in_chunks(tiny, architecture, chunk, queued):
    llm = load(tiny(architecture), queued, chunk=chunk)
    prompts = [random_tokens(length, length) for length in (1, 5, 60, 64, 131)]
    for prompt, result in zip(prompts, llm.generate(prompts, max_tokens=8, **GREEDY), strict=True):
        assert (result.prompt_tokens, len(result.tokens), result.finish_reason) == (prompt, 8, "length")
        assert_greedy(tiny(architecture), result)
    assert_idle(llm)


@every_kind
@pytest.mark.parametrize(("length", "chunk"), [(3, 1), (11, 512), (300, 90), (300, 512)])
def test_logits(tiny, architecture, length, chunk, queued):
    llm, tokens = load(tiny(architecture), queued, chunk=chunk), random_tokens(length)
    expected = plain_logits(tiny(architecture), tokens)
    assert_match(llm.logits(tokens), expected)
    for start in (length - 1, length - 1, length - 1, length // 2):  # from a reused prefix, recorded and replayed
        assert_match(llm.logits(tokens, start), expected[start:])
    assert_idle(llm)


@every_kind
def test_preemption(tiny, architecture, queued):
    llm = load(tiny(architecture), queued, context=192, cache_tokens=256, chunk=48)
    for result in llm.generate([random_tokens(55 + seed, seed) for seed in range(5)], max_tokens=14, **GREEDY):
        assert_greedy(tiny(architecture), result)
    assert llm.stats().preemptions > 0
    assert_idle(llm)


@every_kind
def test_prefixes_are_reused(tiny, architecture, queued):
    llm, system = load(tiny(architecture), queued), random_tokens(140)

    def cached(prompt):
        result = llm.generate(prompt, max_tokens=3, **GREEDY)
        assert_greedy(tiny(architecture), result)
        return result.cached_tokens

    first = system + random_tokens(70, 1)
    again = [cached(first), cached(first), cached([*first, 1, 2, 3])]
    assert again == ([0, 192, 192] if architecture == "qwen35" else [0, 209, 210])
    # A recurrent state is saved where a prompt has been seen to branch.
    branches = [cached(system + random_tokens(70, seed)) for seed in (2, 3)]
    assert branches == [0 if architecture == "qwen35" else 128, 128]
    assert cached(first[:128]) in (0, 64, 127)  # shortened: its last token is always computed
    assert cached([251, *first[1:]]) == 0  # edited


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_conversation_resumes_inside_a_page(tiny, architecture, queued):
    llm = load(tiny(architecture), queued)

    def turn(prompt):
        result = llm.generate(prompt, max_tokens=9, **GREEDY)
        assert_greedy(tiny(architecture), result)
        return result.cached_tokens, prompt + result.tokens

    _, history = turn(random_tokens(30))
    cached, history = turn(history + random_tokens(50, 1))
    assert cached == 38  # a reply's last token is never computed
    assert turn(history + random_tokens(5, 2))[0] == 97
    assert turn([*history[:20], 251, *history[21:]])[0] == 20  # an edit, in a page that has since been filled


@pytest.mark.parametrize(("length", "reused"), [(10, 0), (40, 39), (130, 128), (160, 159)])
def test_a_shared_prompt_is_computed_once(tiny, queued, length, reused):
    results = load(tiny(), queued).generate([random_tokens(length)] * 3, max_tokens=2, **GREEDY)
    assert [result.cached_tokens for result in results] == [0, reused, reused]
    assert results[0].tokens == results[1].tokens == results[2].tokens


def test_prefix_reuse_can_be_off(tiny):
    llm = load(tiny(), reuse_prefixes=False)
    assert [llm.generate(random_tokens(130), max_tokens=1).cached_tokens for _ in range(2)] == [0, 0]


@every_kind
@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 5}, {"seed": 5, "frequency_penalty": 0.5}], ids=str)
def test_drafts_change_no_token(tiny, architecture, options, queued, monkeypatch):
    prompt, options = random_tokens(50), {"max_tokens": 40, "ignore_eos": True, **options}
    truth = prompt + load(tiny(architecture), queued, speculate=False).generate(prompt, **options).tokens

    def propose(self):
        """Right up to a multiple of 9, and then wrong."""
        start = len(self._tokens)
        return tuple(token if at % 9 else 255 for at, token in enumerate(truth[start : start + 6], start))

    monkeypatch.setattr(Drafter, "propose", propose)
    llm = load(tiny(architecture), queued)
    assert prompt + llm.generate(prompt, **options).tokens == truth
    assert 10 < llm.stats().accepted_tokens < llm.stats().drafted_tokens
    assert_greedy(tiny(architecture), llm.generate(truth, max_tokens=2, **GREEDY))  # the pages it left are sound
    assert_idle(llm)


@every_kind
def test_many_clients_on_a_small_cache(tiny, architecture, queued):
    llm = load(tiny(architecture), queued, context=128, cache_tokens=320, chunk=64, max_sequences=6)

    def client(seed):
        rng = random.Random(seed)
        prompt = random_tokens(rng.choice([3, 58, 62, 70]), seed % 4)
        request = llm.submit(prompt, Sampling(max_tokens=rng.randrange(6, 12), **GREEDY))
        for count, _ in enumerate(request):
            if seed % 3 == 0 and count == 1:
                break
        return request.result()

    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(client, range(24)))
    for result in results:
        assert_greedy(tiny(architecture), result)
    assert_idle(llm)


def test_interleaved_streams_and_two_models(tiny, queued):
    first, second = load(tiny(), queued), load(tiny("gemma3"), queued)
    calls = [(first, "one"), (first, "two"), (second, "one")]
    streams, texts = [llm.stream(prompt, max_tokens=12, **GREEDY) for llm, prompt in calls], [""] * 3
    for _ in range(12):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    assert texts == [llm.generate(prompt, max_tokens=12, **GREEDY).text for llm, prompt in calls]


def test_cancelling_running_and_waiting_requests(tiny, queued):
    llm, started = load(tiny(), queued, context=100_000, max_sequences=1), threading.Event()
    running = llm.submit([1], Sampling(ignore_eos=True), lambda piece: started.set())
    waiting = llm.submit([2], Sampling(ignore_eos=True))
    waiting.cancel()
    assert started.wait(10)
    running.cancel()
    assert (running.result().finish_reason, waiting.result().tokens) == ("cancelled", [])
    assert [piece.finish_reason for piece in waiting] == ["cancelled"]
    assert_idle(llm)


def test_an_idle_cpu_waits_for_a_burst_only_while_its_step_has_room(tiny):
    llm, first_tokens = load(tiny(), max_sequences=3, chunk=8), []
    llm._engine._patience = 1000
    requests = []
    for token in range(3):
        time.sleep(0.05)
        assert llm.stats().running == llm.stats().generated_tokens == 0
        requests.append(
            llm.submit([token], Sampling(max_tokens=2, **GREEDY), lambda _: first_tokens.append(llm.stats().running))
        )
    for request in requests:
        request.result()
    assert first_tokens[0] == 3
    assert llm.submit(random_tokens(8), Sampling(max_tokens=1)).result().finish_reason
    assert llm.generate([1], max_tokens=1).finish_reason


def test_a_queued_step_is_one_upload_and_one_replay_ahead_of_the_host(tiny):
    llm = load(tiny(), queued=True, speculate=False)
    llm.generate([[1], [2], [3]], max_tokens=6, ignore_eos=True)
    assert llm.backend.log == ["upload", "upload", "record", "wait", *["upload", "replay", "wait"] * 4, "wait"]


@every_kind
def test_a_warm_up_records_steps_and_disturbs_no_request(tiny, architecture):
    llm = load(tiny(architecture), queued=True, context=100, max_sequences=3, speculate=False)
    llm.warm_up(0)
    assert not llm.backend.log
    running = llm.submit([1, 2], Sampling(max_tokens=30, **GREEDY))
    llm.warm_up(math.inf)
    assert_greedy(tiny(architecture), running.result())
    assert llm.stats().prompt_tokens == 2
    llm.backend.log.clear()
    llm.generate([[1], [2], [3]], max_tokens=1, top_k=0, top_p=1)
    assert llm.backend.log == ["upload", "replay", "wait"]
    assert_idle(llm)


def test_after_a_warm_up_requests_may_join_in_any_way(tiny):
    llm = load(tiny(), queued=True, context=100, max_sequences=20, speculate=False)
    llm.warm_up(math.inf)
    llm.backend.log.clear()
    kinds = [GREEDY, {}, {"top_k": 0}, {"top_k": 0, "top_p": 1}]
    requests = []
    for index in range(20):
        sampling = Sampling(max_tokens=60, **{"ignore_eos": True} | kinds[index % 4])
        started = threading.Event()
        requests.append(llm.submit(random_tokens(1 + index, index), sampling, lambda _, event=started: event.set()))
        started.wait()
    for request in requests[::4]:
        assert_greedy(tiny(), request.result())
    llm.close()
    assert llm.backend.log.count("replay") == llm.backend.log.count("upload") > 60


@every_kind
def test_steps_that_mix_prompts_are_replayed(tiny, architecture):
    llm = load(tiny(architecture), queued=True, reuse_prefixes=False)
    for lengths in ((9, 1, 10), (1, 2, 3, 15), (20, 3)):
        llm.backend.log.clear()
        for result in llm.generate([random_tokens(length, length) for length in lengths], max_tokens=1, **GREEDY):
            assert_greedy(tiny(architecture), result)
    assert llm.backend.log == ["upload", "replay", "wait"]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 0}, {"logprobs": 2}], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_bad_logits_fail_that_request_alone(tiny, options, poison, queued):
    def edit(logits, tokens, positions):
        logits[(tokens == 300) & (positions == 1), 17] = poison
        return logits

    llm = load_edited(tiny(), edit, queued)
    sampling = Sampling(max_tokens=6, seed=1, ignore_eos=True, **options)
    good, bad = llm.submit([1, 2], sampling), llm.submit([1, 300], sampling)
    with pytest.raises(nybble.Error, match="NaN or infinite"):
        list(bad)
    assert good.result().tokens == llm.submit([1, 2], sampling).result().tokens
    with pytest.raises(nybble.Error, match="NaN or infinite"):
        llm.logits([1, 300])
    assert_idle(llm)


@every_kind
def test_running_out_of_memory_fails_the_largest_request_alone(tiny, architecture, queued, monkeypatch):
    hidden = models.Model.hidden

    def limited(self, tokens, *rest):
        result = hidden(self, tokens, *rest)
        if len(tokens) > 50:
            raise torch.OutOfMemoryError("tried to allocate 2 GB\nadvice")
        return result

    monkeypatch.setattr(models.Model, "hidden", limited)
    llm, large = load(tiny(architecture), queued), []

    def interrupt(piece):
        large.append(large or llm.submit(random_tokens(60)))

    assert_greedy(tiny(architecture), llm.submit([1, 2], Sampling(max_tokens=9, **GREEDY), interrupt).result())
    with pytest.raises(nybble.ResourceError, match=r"^out of memory: tried to allocate 2 GB$"):
        large[0].result()
    assert_idle(llm)


def test_a_failing_listener_fails_its_request_alone(tiny):
    llm = load(tiny())
    with pytest.raises(nybble.Error, match="ZeroDivisionError"):
        llm.submit([1], Sampling(ignore_eos=True), lambda piece: 1 / 0).result()
    assert len(llm.generate([1], max_tokens=2, **GREEDY).tokens) == 2
