"""Threads, and the replay of recorded steps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nybble import backends
from nybble.backends.records import Projection, Routing
from tests.support.kernels import moved, randn, random_matrix

CPU = backends.resolve("cpu")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def mixture(x, seed=0):
    """A step of two routed layers, with a PyTorch function between them."""
    router, experts = (
        Projection(moved(random_matrix(*kind, seed=seed), CPU)) for kind in (("F16", 5, 256), ("Q8_0", 5, 256, 256))
    )

    def layer(x):
        routing = CPU.route(CPU.linear(x, [router]), 2)
        return CPU.combine(CPU.linear(x, [experts], routing=routing), routing.weights, residual=x)

    return lambda: layer(CPU.apply(torch.tanh, layer(x)))


def test_a_replay_follows_its_inputs():
    x = randn(3, 256)
    step = mixture(x)
    replay = CPU.recorded(step)
    for seed in range(4):
        x.copy_(randn(3, 256, seed=seed))
        assert torch.equal(replay(), step())


def test_each_call_is_one_step_and_only_the_first_runs_python():
    x, calls = torch.zeros(1, 1, 8), []

    def step():
        calls.append(None)
        return CPU.combine(CPU.apply(lambda x: x.add_(1), x), torch.full((1, 1), 2.0))

    replay = CPU.recorded(step)
    assert [replay()[0, 0].item() for _ in range(3)] == [2, 4, 6]
    assert len(calls) == 1


def test_a_recording_reuses_the_memory_of_dropped_tensors():
    x, twice, addresses = torch.ones(1, 8), torch.full((1, 1), 2.0), set()

    def step():
        y = x
        for _ in range(20):
            y = CPU.combine(y[:, None], twice)
            addresses.add(y.data_ptr())
        return y

    replay = CPU.recorded(step)
    assert replay().tolist() == replay().tolist() == [[2**20] * 8]
    assert len(addresses) == 2


def test_a_step_that_fails_while_it_is_recorded_can_be_tried_again():
    step, failures = mixture(randn(3, 256)), [MemoryError]

    def failing():
        result = step()
        if failures:
            raise failures.pop()
        return result

    replay = CPU.recorded(failing)
    with pytest.raises(MemoryError):
        replay()
    assert torch.equal(replay(), step())
    assert torch.equal(replay(), step())


def test_results_depend_on_neither_threads_nor_company(threads):
    x = randn(400, 256)
    threads(1)
    expected = mixture(x)()
    for count, some in ((2, slice(0, 1)), (3, slice(5, 12)), (7, slice(0, 400))):
        threads(count)
        assert torch.equal(mixture(x[some])(), expected[some])


def test_python_threads_record_and_replay_at_once(threads):
    threads(2)
    steps = [mixture(randn(2, 256, seed=seed), seed) for seed in range(3)]

    def agrees(step):
        expected, replay = step(), CPU.recorded(step)
        return all(torch.equal(replay(), expected) for _ in range(10))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(agrees, steps))


def test_every_number_of_visits_to_an_expert_gives_the_same_bits():
    stack, x = Projection(moved(random_matrix("Q8_0", 12, 20, 256), CPU)), randn(1, 256)
    ids = torch.arange(12, dtype=torch.int32).repeat_interleave(torch.tensor([*range(1, 11), 257, 600]))[:, None]
    alone = [CPU.linear(x, [stack], routing=Routing(expert[None])) for expert in ids.unique()[:, None]]
    assert torch.equal(CPU.linear(x.expand(len(ids), -1), [stack], routing=Routing(ids)), torch.cat(alone)[ids[:, 0]])
