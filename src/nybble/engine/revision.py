"""A second pick on the device, for requests that edit their logits or report log-probabilities.

Edits depend on a request's latest token, which the host has not seen when it launches the next step. So it works them
out while that step runs, and queues them behind it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble.backends import Backend
from nybble.engine import edits
from nybble.engine.sampler import Scores
from nybble.engine.step import Picks, Step


def revised_picks(
    backend: Backend, step: Step, logits: Tensor, edited: Mapping[int, edits.Edits], scored: Mapping[int, int]
) -> Callable[[], Picks]:
    """A way to wait for the picks of the latest step. `scored` has how many alternatives those rows report."""

    def send(values: NDArray[Any]) -> Tensor:
        backend.upload(values, into := torch.empty_like(torch.from_numpy(values), device=logits.device))
        return into

    if scored:
        rows = send(np.array(list(scored)))
        logprobs = _log_softmax(logits[rows])
    if edited:
        edits.apply(edited, logits, send)
        step.pick_again(logits)
    picks = step.download_picks()
    if not scored:
        return picks
    top = logprobs.topk(min(max(scored.values()), logits.shape[1]), sorted=False)
    downloads = [backend.download(part) for part in (logprobs.gather(1, step.picked[rows, None]), *top)]

    def wait() -> Picks:
        columns = zip(scored, *(download().tolist() for download in downloads), strict=True)
        scores = {row: Scores(own, _ranked(tokens, values)[: scored[row]]) for row, (own,), values, tokens in columns}
        return picks()._replace(scores=scores)

    return wait


def _log_softmax(logits: Tensor) -> Tensor:
    """A GPU's order of summation depends on a row's alignment, so all rows are given the same."""
    vocabulary = logits.shape[1]
    return torch.nn.functional.pad(logits, (0, -vocabulary % 4), value=-torch.inf).log_softmax(1)[:, :vocabulary]


def _ranked(tokens: list[int], logprobs: list[float]) -> tuple[tuple[int, float], ...]:
    return tuple(sorted(zip(tokens, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0])))
