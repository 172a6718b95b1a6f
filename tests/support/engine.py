"""Stand-ins that let the engine's GPU path, and scripted models, run on a CPU."""

import random
from dataclasses import dataclass, field
from unittest import mock

import torch

import nybble
from nybble.backends.reference import ReferenceBackend
from nybble.engine.sizing import pace_for
from nybble.models import Model

_OPERATIONS = ("embedding", "linear", "glu", "rms_norm", "rotations", "attention", "delta_net", "apply")


@dataclass(frozen=True)
class Replaying(ReferenceBackend):
    """Replays as a graph does: only the back end's operations run again, on the same tensors. Keeps a log."""

    log: list = field(default_factory=list, compare=False)
    tapes: list = field(default_factory=list, compare=False)

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if name not in _OPERATIONS or not self.tapes:
            return found

        def taped(*arguments, **options):
            result = found(*arguments, **options)
            self.tapes[-1].append(lambda: result.copy_(found(*arguments, **options)))
            return result

        return taped

    def recorded(self, step):
        tape, results = [], []

        def replay():
            self.log.append("replay" if results else "record")
            if results:
                for operation in tape:
                    operation()
            else:
                self.tapes.append(tape)
                try:
                    results.append(step())
                finally:
                    self.tapes.pop()
            return results[0]

        return replay

    def allocate_cache(self, *arguments):
        cache = super().allocate_cache(*arguments)
        for tensor in cache.tensors:
            tensor.view(torch.uint8).fill_(255)  # NaN: nothing may depend on a slot that was never written
        return cache

    def upload(self, values, into):
        self.log.append("upload")
        super().upload(values, into)

    def download(self, tensor):
        wait = super().download(tensor)
        return lambda: self.log.append("wait") or wait()


def load(path, queued=False, **options):
    """With `queued`, steps are padded, sampled and overlapped as on a GPU."""
    pace = pace_for("cuda" if queued else "cpu", options.get("chunk"))
    options = {"kv_type": "f32", "device": Replaying(torch.device("cpu"))} | options
    with mock.patch("nybble.loading.pace_for", return_value=pace):
        return nybble.load(path, **options)


def load_edited(path, edit, queued=False, **options):
    """A model whose logits are `edit(logits, tokens, positions)`, with a token and a position for each row."""

    class Edited(Model):
        def hidden(self, tokens, batches, state):
            hidden = super().hidden(tokens, batches, state)
            return self.backend.apply(lambda *parts: torch.column_stack(parts), hidden, tokens, batches[0].positions)

        def logits(self, hidden):
            logits = super().logits(hidden[:, :-2])
            return self.backend.apply(lambda x, rows: edit(x.clone(), *rows.long().T), logits, hidden[:, -2:])

    with mock.patch("nybble.models.decoder.Model", Edited):
        return load(path, queued, **options)


def load_scripted(path, script, queued=False, **options):
    """After a one-token prompt, the model emits `script`, and then repeats its last token."""

    def edit(logits, tokens, positions):
        chosen = torch.tensor(script)[positions.clamp(max=len(script) - 1)]
        return logits.scatter_(1, chosen[:, None], 100.0)

    return load_edited(path, edit, queued, **options)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(250), k=count)


def assert_idle(llm):
    """Nothing runs, and every page and slot has been returned."""
    stats, slots = llm.stats(), llm._engine._cache.slots
    assert (stats.running, stats.waiting, stats.free_pages, slots.available) == (0, 0, stats.total_pages, slots.size)
