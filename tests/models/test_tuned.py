"""Every architecture on the tuned back ends, against the reference."""

import pytest
import torch

from nybble import gguf, models
from nybble.backends.records import Batch
from tests.support.kernels import HAS_CARD, REFERENCE, tuned
from tests.support.models import SETTINGS, assert_match, run, tiny_model

TOKENS = list(range(3, 83))
PROMPT = 60  # the steps after it cross into a new page
CARD = pytest.param("gpu", marks=pytest.mark.skipif(not HAS_CARD, reason="whole models are slow in the interpreter"))


@pytest.mark.parametrize("architecture", SETTINGS)
@pytest.mark.parametrize("name", ["cpu", CARD])
@torch.inference_mode()
def test_a_prompt_and_then_a_replayed_step(tmp_path, name, architecture):
    file, backend = gguf.open(tiny_model(tmp_path / "m.gguf", architecture)), tuned(name, precision="f32")
    model = models.load(file, backend)
    state = model.allocate([2] * len(model.windows), 1, "f32")

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    def step_over(tokens, positions):
        batch = Batch(positions, 0 * positions, ints(0, len(tokens)), ints([1, 0]), ints(0), len(tokens))
        return lambda: model.logits(model.hidden(tokens, [batch] * len(model.windows), state))

    logits = [step_over(ints(*TOKENS[:PROMPT]), ints(*range(PROMPT)))().cpu()]
    token, position = ints(TOKENS[PROMPT]), ints(PROMPT)
    replay = backend.recorded(step_over(token, position))
    for index in range(PROMPT, len(TOKENS)):
        token.fill_(TOKENS[index])
        position.fill_(index)
        logits.append(replay().to("cpu", copy=True))
    assert_match(torch.cat(logits), run(models.load(file, REFERENCE), TOKENS))
