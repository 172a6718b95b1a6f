"""How large the cache and the steps are, for a model on a device."""

from bisect import bisect_right
from dataclasses import dataclass

from nybble.backends.records import PAGE, CacheType
from nybble.engine.cache import pages_for
from nybble.engine.options import check_integer
from nybble.errors import InputError, ResourceError
from nybble.models import Model

_DEFAULT_SHARE = 0.5  # of free memory; the rest is for activations, other models and the caller
_BATCH_TOKENS = 65536  # the default cache holds this much even if the context is shorter, for batches
_SLOT_SHARE = 0.25  # of the cache's memory, at most
_CHECKPOINTS = 16
_FULL_WINDOWS = 16  # a sliding pool has room for this many sequences that are longer than the window


@dataclass(frozen=True)
class Pace:
    """How steps are shaped to suit a kind of device."""

    chunk: int  # most tokens in a step
    recorded: int  # most tokens in a recorded step, which keeps its own buffers
    queued: bool  # the device works behind the host, and a few more tokens in a step cost it almost nothing
    patience: float = 0  # seconds that an idle engine waits for the next request of a burst


def pace_for(device: str, chunk: int | None = None) -> Pace:
    if device == "cpu":
        return Pace(chunk or 512, 32, queued=False, patience=0.01)
    return Pace(chunk or 4096, 1024, queued=True)


@dataclass(frozen=True)
class Wishes:
    """What the caller asked for. None leaves a size to `choose_sizes`."""

    context: int | None = None
    kv_type: CacheType = "f16"
    cache_tokens: int | None = None
    max_sequences: int = 64
    chunk: int | None = None

    def __post_init__(self) -> None:
        check_integer("context", self.context, 1, 2**31 - 1, optional=True)
        check_integer("cache_tokens", self.cache_tokens, 1, 2**31 - 1, optional=True)
        check_integer("max_sequences", self.max_sequences, 1, 1024)
        check_integer("chunk", self.chunk, 1, 65536, optional=True)
        if self.context and self.cache_tokens and self.cache_tokens < self.context:
            raise InputError(f"cache_tokens is {self.cache_tokens}, less than one context of {self.context} tokens")


@dataclass(frozen=True)
class Sizes:
    context: int
    sequences: int
    pages: tuple[int, ...]  # for each kind of attention, without the spare
    slots: int


def choose_sizes(model: Model, wishes: Wishes, device: str, free: int) -> Sizes:
    """Sizes that were asked for are met or refused. The others shrink to a share of the free memory."""
    context, cache_tokens, sequences = wishes.context, wishes.cache_tokens, wishes.max_sequences
    page_bytes, chunk, slots = model.page_bytes(wishes.kv_type), pace_for(device, wishes.chunk).chunk, 0
    if model.is_recurrent:
        slots = max(2, min(sequences + _CHECKPOINTS, int(free * _DEFAULT_SHARE * _SLOT_SHARE) // model.slot_bytes))

    def pools(pages: int) -> tuple[int, ...]:
        return tuple(min(pages, _sliding_pages(w, chunk, sequences)) if w else pages for w in model.windows)

    def cost(pages: int) -> int:
        paged = sum((count + 1) * size for count, size in zip(pools(pages), page_bytes, strict=True))
        return paged + (slots + 1) * model.slot_bytes

    pages = pages_for(cache_tokens or context or 1)
    if cost(pages) > free:
        raise ResourceError(
            f"a cache of {pages * PAGE:,} tokens needs {cost(pages) / 1e9:,.2f} GB, and {device} has"
            f" {free / 1e9:,.2f} GB free: use a shorter context or a smaller kv_type"
        )
    if cache_tokens is None:
        longest = pages_for(context or model.context_length)
        wanted = max(longest, min(sequences * longest, pages_for(_BATCH_TOKENS)))
        pages = max(pages, bisect_right(range(1, wanted + 1), free * _DEFAULT_SHARE, key=cost))
    return Sizes(int(context or min(model.context_length, pages * PAGE)), sequences, pools(pages), slots)


def _sliding_pages(window: int, chunk: int, sequences: int) -> int:
    return pages_for(chunk) + max(_FULL_WINDOWS * (pages_for(window) + 1), 4 * sequences)
