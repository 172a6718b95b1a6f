import numpy as np
import pytest
import torch

from nybble import InputError, Sampling
from nybble.engine.sampler import GREEDY, Sampler, draw, log_probabilities, picking_for
from nybble.engine.speculation import Drafter
from tests.support.kernels import HAS_CARD, moved, tuned

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
FILTERS = [{}, {"temperature": 0.5}, {"top_k": 5}, {"top_k": 300}, {"top_p": 0.7}, {"top_p": 0}, {"min_p": 0.1}]
FILTERS += [{"top_k": 10**6}, {"min_p": 1}, {"temperature": 1.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05}]


def random_logits(size=4500):
    return np.random.default_rng(0).standard_normal(size, np.float32) * 3


@pytest.fixture(params=["reference", "gpu"])
def on_device(request):
    backend = tuned(request.param)

    def pick(logits, draws):
        batch, rows = moved((torch.tensor(logits).expand(len(draws), -1), torch.tensor(draws).float()), backend)
        peaks, tokens = batch.new_empty(len(draws)), batch.new_empty(len(draws), dtype=torch.int64)
        backend.pick(batch, rows, peaks, tokens, picking_for(draws))
        return tokens.tolist()

    return pick


def transformers_distribution(logits, options):
    transformers = pytest.importorskip("transformers")
    scores = torch.from_numpy(logits)[None].double()
    for warper in (
        transformers.TemperatureLogitsWarper(float(options.temperature)),
        transformers.TopKLogitsWarper(options.top_k or len(logits)),
        transformers.TopPLogitsWarper(options.top_p),
        transformers.MinPLogitsWarper(options.min_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_both_samplers_invert_the_distribution_that_transformers_gives(filters, on_device):
    logits, options = random_logits(), Sampling(seed=3, **OFF | filters)
    sampler = Sampler(options)
    uniforms = [sampler.uniform(position) for position in range(200)]
    expected = transformers_distribution(logits, options).cumsum().searchsorted(uniforms, side="right").tolist()
    assert [sampler.pick(logits, [0] * position) for position in range(200)] == expected
    count = 200 if HAS_CARD else 3  # the interpreter is slow
    assert on_device(logits, [sampler.draw_at(at, len(logits)) for at in range(count)]) == expected[:count]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_an_impossible_token_is_never_drawn(filters, uniform, on_device):
    logits, options = np.full(700, -np.inf, np.float32), Sampling(**OFF | filters)
    logits[[300, 301, 513]] = 1e5
    expected = 513 if uniform else 300
    assert draw(logits, 1e5, options, uniform) == expected
    assert on_device(logits, [Sampler(options).draw_at(0, 700)._replace(uniform=uniform)]) == [expected]


def test_rows_on_the_device_do_not_affect_each_other(on_device):
    samplers = [Sampler(Sampling(seed=seed, **OFF | filters)) for seed, filters in enumerate(FILTERS)]
    rows = [GREEDY] + [sampler.draw_at(0, 4500) for sampler in samplers]
    logits = random_logits().round()  # full of ties
    assert on_device(logits, rows) == [on_device(logits, [row])[0] for row in rows]
    assert on_device(logits, rows) == [logits.argmax()] + [sampler.pick(logits, []) for sampler in samplers]


def test_draws_are_uniform_over_positions_and_over_seeds():
    sampler = Sampler(Sampling(seed=0))
    by_position = [sampler.uniform(position) for position in range(4000)]
    by_seed = [Sampler(Sampling(seed=seed)).uniform(0) for seed in range(4000)]
    for values in (by_position, by_seed):
        assert np.abs(np.sort(values) - np.linspace(0, 1, 4000)).max() < 0.03  # Kolmogorov's test at 0.15%
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.05
    assert Sampler(Sampling()).uniform(0) != Sampler(Sampling()).uniform(0)


@pytest.mark.parametrize(
    ("options", "logits", "expected"),
    [
        ({"repeat_penalty": 2}, [3, 2, 1.2, 0], [1, 0, 0, 0]),  # token 0 is in the prompt
        ({"repeat_penalty": 2}, [-1, -1.5, -9, -9], [1, 0, 0, 0]),
        ({"repeat_penalty": 2, "repeat_last_n": 1}, [3, 2, 1.2, 0], [1, 0, 1, 0]),
        ({"presence_penalty": 1.5}, [3, 2, 1.2, 0], [0, 1, 0, 0]),
        ({"frequency_penalty": 1.1}, [3, 2, 1.2, 0], [0, 1, 0, 2]),
        ({"logit_bias": {0: -np.inf, 3: 2.5}}, [3, 2, 1.2, 0], [3, 3, 3, 3]),
    ],
)
def test_penalties_and_bias(options, logits, expected):
    sampler, tokens = Sampler(Sampling(temperature=0, **options)), [0]
    for _ in expected:
        tokens.append(sampler.pick(np.array(logits, np.float32), tokens))
    assert tokens[1:] == expected


def test_banning_every_token_is_an_error():
    with pytest.raises(InputError, match="no token to pick"):
        Sampler(Sampling(logit_bias={0: -np.inf, 1: -np.inf})).pick(np.zeros(2, np.float32), [0])


def test_log_probabilities():
    logits = np.log(np.array([0.1, 0.6, 0.3], np.float32)) + 5
    logprob, top = log_probabilities(logits, 0, 20)
    assert (np.exp(logprob), [token for token, _ in top]) == (pytest.approx(0.1), [1, 2, 0])
    assert log_probabilities(logits, 0, 0)[1] == ()


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": value} for value in (-1, np.nan, np.inf, "1", None)),
        *({"max_tokens": value} for value in (-1, 1.5)),
        *({name: 1.5} for name in ("top_k", "top_p", "min_p", "seed", "stop", "logit_bias", "regex", "grammar")),
        {"repeat_penalty": 0},
        {"logprobs": 101},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: np.nan}},
        {"regex": "a", "json_schema": {}},
        {"regex": "a", "ignore_eos": True},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Sampling(**options)


def test_a_draft_continues_the_repeated_passage_and_grows_with_the_match():
    tokens = [*range(100), 200, 10, 11]
    drafter = Drafter(tokens)
    assert drafter.propose() == ()
    tokens += [12, 13]
    assert drafter.propose() == (14,)
    tokens.append(14)
    assert drafter.propose() == (15, 16, 17)
    tokens += range(15, 40)
    assert drafter.propose() == tuple(range(40, 55))
    tokens.append(201)
    assert drafter.propose() == ()


@pytest.mark.parametrize("edit", [[201, 31], [201, 202, 203, 30], [33]], ids=["replaced", "inserted", "deleted"])
def test_a_copy_is_drafted_again_one_token_after_an_edit(edit):
    assert Drafter([*range(100), 200, *range(10, 30), *edit]).propose() == tuple(range(edit[-1] + 1, edit[-1] + 8))


def test_a_long_prompt_is_mapped_over_a_few_steps_and_the_latest_occurrence_counts():
    tokens = [*range(10_000), *range(20, 30), *range(10_000, 15_000)]
    drafter = Drafter(tokens)
    for start, draft in [(20, ()), (3000, ()), (26, (10_000,)), (0, (4,))]:
        tokens += [-start - 1, *range(start, start + 4)]
        assert drafter.propose() == draft


def test_a_loop_is_drafted_past_the_end():
    assert Drafter([1, 2] * 8).propose() == (1, 2, 1, 2, 1, 2, 1)


def test_failed_drafts_make_it_wait_for_a_longer_match():
    drafter = Drafter([*range(100), *range(5)])
    assert drafter.propose()
    drafter.report(3, 0)
    assert not drafter.propose()
    drafter.report(7, 7)
    assert drafter.propose()
