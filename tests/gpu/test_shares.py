"""How attention's programs divide a step among themselves."""

from collections import defaultdict
from itertools import accumulate, product

import pytest
import torch

from nybble.backends.records import Batch
from tests.support.kernels import gpu, moved

triton = pytest.importorskip("triton")
tl = triton.language
from nybble.backends.gpu import shares  # noqa: E402
from nybble.backends.gpu.heads import Geometry, Inputs  # noqa: E402
from nybble.backends.gpu.target import Target  # noqa: E402

G = Geometry(heads=6, kv_heads=2, size=128, pairs=0, rotate_halves=False, hadamard=1)


@triton.jit
def report(inputs, sequences, wanted, out, G: tl.constexpr, T: tl.constexpr):
    share = shares.find(inputs, sequences, wanted, None, G, T)
    for field in tl.static_range(7):
        tl.store(out + 7 * tl.program_id(0) + field, share[field])


def shared_out(sequences, longest, apart=False):
    """For (tokens, context) pairs: the splits that work on each (sequence, KV head, row), and how many they expect."""
    backend, lengths = gpu(), [length for length, _ in sequences]
    positions = torch.tensor([at for length, context in sequences for at in range(context - length, context)]).int()
    starts, pages = torch.tensor([0, *accumulate(lengths)]).int(), torch.zeros(len(lengths), 256).int()
    batch = moved(Batch(positions, positions, starts, pages, starts, longest), backend)
    target, cache = Target(backend.device, "small", 20, 227 << 10), backend.allocate_cache(1, 2, 128, "f16")
    tiling, programs, wanted = shares.tiling(target, G, batch, cache, torch.float16, False, apart)
    out = torch.empty(programs, 7, dtype=torch.int32, device=backend.device)
    report[(programs,)](Inputs(None, None, None, None, *batch[:4], 256), len(lengths), wanted, out, G, tiling)
    found = defaultdict(list)
    for head, sequence, _, first_row, count, split, splits in map(shares.Share._make, out.tolist()):
        for row in range(first_row, first_row + count):
            found[sequence, head, row].append((split, splits))
    return found


@pytest.mark.parametrize(
    ("sequences", "longest", "apart", "taken"),
    [
        ([(1, 5000)], 1, False, [0]),
        ([(1, 70)] * 129 + [(1, 16000)], 1, False, range(130)),
        ([(1, 900), (0, 0), (1, 300)], 1, False, [0, 2]),
        ([(1, 900), (0, 0), (50, 4000), (22, 22), (0, 0)], 128, False, [0, 2, 3]),
        ([(1, 900), (0, 0), (50, 4000), (1, 1)], 64, True, [2]),
        ([(1, 900), (0, 0), (50, 4000), (1, 1)], 1, True, [0, 3]),
        ([(500, 500), (3, 9000)], 500, False, [0, 1]),
    ],
    ids=["alone", "uneven", "one-empty", "padded", "prompt-apart", "company-apart", "full"],
)
def test_each_row_meets_each_of_its_splits_once(sequences, longest, apart, taken):
    found = shared_out(sequences, longest, apart)
    assert set(found) == {(s, *rest) for s in taken for rest in product(range(2), range(3 * sequences[s][0]))}
    assert all(parts == [(split, len(parts)) for split in range(len(parts))] for parts in found.values())


def test_programs_go_where_the_keys_are():
    found = shared_out([(1, 100)] * 20 + [(1, 8000)], 1)
    assert (len(found[0, 0, 0]), len(found[20, 0, 0])) == (1, 24)  # four fifths of the keys, and 30 programs
