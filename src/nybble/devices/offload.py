"""Keeps a model's first layers, or their experts, on the CPU, and runs them there. The rest is on the GPU."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import models
from nybble.backends import Backend
from nybble.backends.records import Routing
from nybble.devices.batches import flattened, rebuilt
from nybble.devices.options import Setup
from nybble.engine.sizing import Wishes, choose_sizes
from nybble.errors import ResourceError
from nybble.gguf import File
from nybble.layers import DeltaNetLayer, Layer, Mixture, Parallel, PostNorm, Scaled, SelfAttention, Step, within
from nybble.layers.feed_forward import Stack
from nybble.models import Holding, Model
from nybble.models.plan import excerpts, planned_bytes
from nybble.models.reader import Reader, room_for
from nybble.progress import progress

_REORDERED = 1.03  # resident bytes for each of the file's
_WORKING_BYTES = 512 << 20  # activations, and the GPU's scratch memory
_USEFUL_CONTEXT = 4096  # room for this is left when no context is asked for

_log = logging.getLogger("nybble")


class Choice(NamedTuple):
    """How many of the first layers are on the CPU whole, and how many have at least their experts there."""

    layers: int
    experts: int


def load(file: File, setup: Setup, wishes: Wishes) -> Model:
    """On one device if it fits there and nothing else is asked for."""
    if setup.threads:
        torch.set_num_threads(setup.threads)
    backend, deltas = setup.backend(setup.device), setup.deltas(file)  # first, so a wrong adapter costs no load
    if backend.device.type == "cpu" and setup.device in ("auto", "cpu"):
        if setup.gpu_layers or setup.cpu_moe:
            _log.warning("No GPU is in use, so every layer and expert runs on the CPU.")
        return models.load(file, backend, setup.context, deltas)
    plan = models.survey(file, setup.context)[0]
    choice = choose(file, plan, setup, wishes, backend)
    if not any(choice):
        return models.load(file, backend, setup.context, deltas)
    host = setup.backend("cpu")
    if choice.layers == _depth(plan):
        return models.load(file, host, setup.context, deltas)

    here, there = _weight_bytes(plan, choice)
    with room_for(file, here, backend), progress(f"Loading {file.path.name}", here + there) as advance:
        plan, reader = models.outline(file, setup.context).build(), Reader(file, host, deltas, advance)
        with room_for(file, there, host):
            plan = _divided(plan, choice, reader.backend, reader.part)
        return Reader(file, backend, deltas, advance).model(plan)


# Choosing


def choose(file: File, plan: Model, setup: Setup, wishes: Wishes, backend: Backend) -> Choice:
    """What was asked for, and as little more as makes the rest fit. Experts go first: a token reads few of them."""
    depth, has_experts = _depth(plan), any(within(plan.layers, Mixture))
    experts = min(depth if setup.cpu_moe is True else setup.cpu_moe or 0, depth) * has_experts
    if setup.gpu_layers is not None:
        return Choice(max(depth - setup.gpu_layers, 0), experts)
    most = depth if has_experts and setup.cpu_moe is None else experts
    choices = [Choice(0, count) for count in range(experts, most)] + [Choice(count, most) for count in range(depth + 1)]
    if backend.device.type == "cpu":
        return choices[0]
    # By default the cache takes half of what is left, so room for two contexts gives one.
    tokens = wishes.cache_tokens or wishes.context or 2 * min(_USEFUL_CONTEXT, plan.context_length)
    fits = partial(_fits, plan, replace(wishes, cache_tokens=tokens), free := backend.free_memory())
    if fits(choices[0]):
        return choices[0]
    choice = choices[bisect_left(choices, True, hi=len(choices) - 1, key=fits)]
    _log.warning(
        f"{file.path.name!r} ({planned_bytes(plan) / 1e9:,.1f} GB) and its cache do not fit in the "
        f"{free / 1e9:,.1f} GB free on {backend.device}. Keeping {_described(choice, depth)} on the CPU."
    )
    return choice


def _fits(plan: Model, wishes: Wishes, free: int, choice: Choice) -> bool:
    own = _divided(plan, choice, plan.backend, lambda part: part).shapes(on_host=False)
    with suppress(ResourceError):
        choose_sizes(own, wishes, "gpu", free - int(planned_bytes(own) * _REORDERED) - _WORKING_BYTES)
        return True
    return False


def _weight_bytes(plan: Model, choice: Choice) -> tuple[int, int]:
    """On the GPU, and on the CPU."""
    moved: list[object] = []
    return planned_bytes(_divided(plan, choice, plan.backend, moved.append)), planned_bytes(tuple(moved))


def _described(choice: Choice, depth: int) -> str:
    layers, more = f"{choice.layers} of {depth} layers", choice.experts - choice.layers
    if more <= 0:
        return layers
    return f"{layers} and the experts of {more} more" if choice.layers else f"the experts of {more} of {depth} layers"


# Dividing


@dataclass(frozen=True, eq=False, repr=False)
class Offloaded(Model):
    host: Backend
    choice: Choice
    depth: int
    host_caches: tuple[int, ...]
    host_slots: tuple[int, ...]

    @property
    def waits_for_host(self) -> bool:
        return True

    def compile(self, step: Callable[[], Tensor]) -> None:
        """Not ahead of time: the CPU would take its part of the step for a real one."""

    def describe(self) -> str:
        return f"{super().describe()}; {_described(self.choice, self.depth)} on the {self.host.describe()}"

    def holdings(self) -> list[Holding]:
        sides = (self.shapes(on_host=False), self.backend), (self.shapes(on_host=True), self.host)
        return [Holding(shapes, str(backend.device), backend.free_memory()) for shapes, backend in sides]

    def shapes(self, on_host: bool) -> Model:
        """With the caches and slots of one side."""
        caches = [
            cache if (index in self.host_caches) == on_host else cache._replace(heads=0)
            for index, cache in enumerate(self.caches)
        ]
        slots = [slot for index, slot in enumerate(self.slots) if (index in self.host_slots) == on_host]
        return replace(self, caches=tuple(caches), slots=tuple(slots))

    def _keeper_of_cache(self, index: int) -> Backend:
        return self.host if index in self.host_caches else self.backend

    def _keeper_of_slots(self, index: int) -> Backend:
        return self.host if index in self.host_slots else self.backend


def _divided(plan: Model, choice: Choice, host: Backend, read: Callable[[Any], Any]) -> Offloaded:
    """`read` is given each part that goes to the CPU. The rest stays a plan."""
    first = tuple(layer for layer in plan.layers if _number(layer) < choice.layers)
    caches = tuple(layer.cache for layer in within(first, SelfAttention))

    def is_moved(layer: Layer) -> bool:  # one that borrows a cache has to be where that is
        return layer in first or any(inner.cache in caches for inner in within((layer,), SelfAttention))

    def without_experts(layer: Layer) -> Layer:
        match layer:
            case Mixture():
                return replace(layer, stack=HostExperts(host, read(layer.stack)))
            case Parallel(one, other):
                return Parallel(without_experts(one), without_experts(other))
            case PostNorm(inner) | Scaled(inner):
                return replace(layer, layer=without_experts(inner))
        return layer

    layers: list[Layer] = []
    for moves, run in groupby(plan.layers, is_moved):
        if moves:
            layers.append(HostLayers(host, read(tuple(run))))
        else:
            layers += (without_experts(layer) if _number(layer) < choice.experts else layer for layer in run)
    slots = tuple(layer.state for layer in within(first, DeltaNetLayer))
    divided = replace(plan, layers=tuple(layers))
    return divided.extended(
        Offloaded, host=host, choice=choice, depth=_depth(plan), host_caches=caches, host_slots=slots
    )


def _number(layer: Layer) -> int:
    """Of the block that it is part of, as the names of the file's tensors have it."""
    return int(excerpts(layer)[-1].names[0].split(".")[1])


def _depth(plan: Model) -> int:
    return _number(plan.layers[-1]) + 1


# Running. These are not dataclasses, so the GPU's reader leaves what they hold alone.


class HostLayers:
    def __init__(self, host: Backend, layers: tuple[Layer, ...]) -> None:
        self.host, self.layers = host, layers

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        windows, longest, state = tuple(step.batches), step.batch.longest, step.state

        def run(x: Tensor, tokens: Tensor, embedded: Tensor, *places: Tensor) -> Tensor:
            batches = dict(zip(windows, rebuilt(places, longest), strict=True))
            return Step(self.host, tokens, embedded, batches, state).through(self.layers, x)

        return step.backend.delegate(
            self.host, run, x, step.tokens, step.embedded, *flattened([*step.batches.values()])
        )


class HostExperts:
    def __init__(self, host: Backend, stack: Stack) -> None:
        self.host, self.stack = host, stack

    def __call__(self, x: Tensor, step: Step, residual: None, routing: Routing) -> Tensor:
        there = replace(step, backend=self.host)
        return step.backend.delegate(self.host, lambda x, ids: self.stack(x, there, None, Routing(ids)), x, routing.ids)
