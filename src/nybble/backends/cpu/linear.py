"""Projections and norms. A task is a panel or two, and a block of tokens that share an expert."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from math import pi, sqrt
from typing import NamedTuple

from torch import Tensor

from nybble.backends.cpu import experts, maths, products
from nybble.backends.cpu.coding import Coding, Encoded, coding_for, encode
from nybble.backends.cpu.compiler import address_of
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import Array, Lanes, Pointer, Record, call, local, loop, scratch, strips, when
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.operands import DECODED_BYTES
from nybble.backends.cpu.panels import ROWS, VECTOR, grid_of, reorder_of
from nybble.backends.cpu.runtime import empty, run
from nybble.backends.cpu.values import I32, I64, Value, clamp, constant, fma, minimum, where
from nybble.backends.records import CLAMP, CLAMPED_SLOPE, Activation, Norm, Precision, Projection, Routing
from nybble.formats import Format
from nybble.formats.layout import UNIT

BLOCK = 256  # tokens that share the decoding of a panel
_MANY = 32  # tokens for each matrix, from which several panels at once are quicker
_TILES = range(1, products.DIRECT + 1)
_TWO = Lanes(0, 2 * ROWS)  # panels' sums at once, so that the long chains of their activations overlap


class _Routines(NamedTuple):
    """What multiplies one format."""

    grid: Tensor | None  # with words, a panel's scales take its place
    chunk: int
    direct: list[int]  # for 1, 2, ... tokens. Only those that can be called are compiled
    matmul: int


class _Product(NamedTuple):
    """A projection, with its activations."""

    panels: Tensor  # [experts, panels, bytes]
    x: Encoded
    units: int
    routines: _Routines
    bias: Tensor | None  # [experts, N]
    scale: Tensor | None  # [experts]


@cache
def _plan(isa: Isa, format: Format, precision: Precision, counts: range, panels: int) -> tuple[Coding, _Routines]:
    """For blocks with these numbers of tokens, where one past `DIRECT` stands for any more."""
    layout = reorder_of(format).layout
    coding, tiles = coding_for(isa, layout, precision), {min(count, products.DIRECT) for count in counts}
    return coding, _Routines(
        None if coding.method == "words" else grid_of(format),
        coding.chunk,
        [address_of(products.direct, isa, layout, coding, tile, panels) if tile in tiles else 0 for tile in _TILES],
        address_of(products.matmul, isa, coding, panels) if counts[-1] > products.DIRECT else 0,
    )


def project(
    isa: Isa,
    precision: Precision,
    x: Tensor,
    outputs: Sequence[Sequence[Projection]],
    activation: Activation | None,
    norm: Norm | None,
    residual: Tensor | None,
    routing: Routing | None,
) -> Tensor:
    """The outputs side by side. Each is one projection or, with an activation, a gate and an up."""
    x = x[:, None] if x.ndim == 2 else x
    visits = len(x) if routing is None else routing.ids.numel()
    most = min(visits, products.DIRECT + 1)
    counts = range(most if routing is None else 0, most + 1)
    stack = 1 if routing is None else outputs[0][0].matrix.shape[0]
    panels = isa.panels if visits >= _MANY * stack else 1
    preparation: list[Launch] = []
    encoded: dict[Coding, Encoded] = {}

    def product(projection: Projection) -> _Product:
        matrix, bias, scale = projection
        coding, routines = _plan(isa, matrix.format, precision, counts, panels)
        if coding not in encoded:
            encoded[coding], launch = encode(isa, x, norm, coding)
            preparation.append(launch)
        bias = bias[None] if bias is not None and bias.ndim == 1 else bias
        return _Product(matrix.streams[0], encoded[coding], -(-matrix.columns // UNIT), routines, bias, scale)

    schedule, blocks = None, -(-visits // BLOCK)
    if routing is not None:
        schedule, launch = experts.schedule(isa, routing.ids, stack, x.shape[1], BLOCK)
        blocks = len(schedule.blocks)
        preparation.append(launch)

    out, launches, first = empty(visits, sum(parts[0].matrix.rows for parts in outputs)), [], 0
    for parts in outputs:
        rows, factors = parts[0].matrix.rows, list(map(product, parts))
        arguments = factors, activation, schedule, blocks, residual, out, first, rows, Fixed(panels)
        launches.append(Launch(isa, _project, blocks * -(-rows // (panels * ROWS)), *arguments))
        first += rows
    run(isa, preparation, launches)
    return out if routing is None else out.view(*routing.ids.shape, first)


def _project(
    isa: Isa,
    task: Value,
    factors: list[Record],
    activation: Activation | None,
    schedule: Record,
    blocks: Value,
    residual: Array | None,
    out: Array,
    first_column: Value,
    rows: Value,
    panels: int,
) -> None:
    width = panels * ROWS
    stack, spans = factors[0].panels.shape[0], (rows + width - 1) // width
    block, first_row = task // spans, task % spans * width
    own = partial(strips, minimum(first_row + width, rows), first_row)
    if schedule is None:
        expert, first = constant(0, I64), out.shape[0] * block // blocks
        count = out.shape[0] * (block + 1) // blocks - first
        tokens = local(BLOCK, dtype=I32)
        for member in loop(count):
            tokens[member] = first + member
    else:
        expert, first, count = (schedule.blocks[block, column] for column in range(3))
        tokens = (schedule.tokens.pointer + 4 * first).array(I32, BLOCK)

    chunk, sums = scratch(panels * DECODED_BYTES), [local(BLOCK, width) for _ in factors]
    for product, totals in zip(factors, sums, strict=True):
        for member in loop(0, count, _TWO.width // width):
            totals[member, _TWO] = 0
        with when((count > 0) & (expert < stack)):
            last = product.panels.shape[1] - 1  # it stands in for any panel past the end
            weights = [product.panels[expert, minimum(first_row // ROWS + i, last)] for i in range(panels)]
            _multiply(product, weights, tokens, count, chunk, totals)
            _scale(product, expert, tokens, count, totals, Lanes(0, width))
            if product.bias is not None:
                _shift(product.bias[expert], own(), first_row, count, totals)
    if activation is not None:
        for member in loop(0, count, _TWO.width // width):
            sums[0][member, _TWO] = _activate(sums[0][member, _TWO], sums[1][member, _TWO], activation)

    for part in own():
        place = part._replace(start=first_column + part.start)
        for member in loop(count):
            visit = first + member if schedule is None else schedule.visits[first + member]
            y = sums[0][member, Lanes(part.start - first_row)]
            out[visit, place] = y if residual is None else y + residual[visit, place]


def _multiply(product: Record, panels: list[Array], tokens: Array, count: Value, chunk: Pointer, totals: Array) -> None:
    routines, records, chunks = product.routines, product.x.records, product.x.records.shape[0]
    direct = routines.direct[0]
    for fewer, routine in enumerate(routines.direct):
        direct = where(count > fewer, routine, direct)
    for index in loop(chunks):
        units = minimum(product.units - index * routines.chunk, routines.chunk)
        inputs = units, records[index].pointer, tokens.pointer
        for i, panel in enumerate(panels):
            table = (
                panel.pointer + (panel.shape[0] - chunks * VECTOR) if routines.grid is None else routines.grid.pointer
            )
            decoded, out = chunk + i * DECODED_BYTES, totals.pointer + i * VECTOR
            call(direct, panel.pointer, table, index * routines.chunk, decoded, *inputs, out)
        with when(count > products.DIRECT):
            following = where(index + 1 < chunks, 1, -index) * records.strides[0]
            call(routines.matmul, count, following, chunk, *inputs, totals.pointer)


def _scale(product: Record, expert: Value, tokens: Array, count: Value, totals: Array, rows: Lanes) -> None:
    if product.x.scales is not None:
        for member in loop(count):
            totals[member, rows] *= product.x.scales[tokens[member]]
    if product.scale is not None:
        for member in loop(count):
            totals[member, rows] *= product.scale[expert]


def _shift(bias: Array, rows: Iterable[Lanes], first_row: Value, count: Value, totals: Array) -> None:
    for part in rows:
        for member in loop(count):
            totals[member, Lanes(part.start - first_row)] += bias[part]


def _activate(gate: Value, up: Value, activation: Activation) -> Value:
    if activation == "clamped":
        gate = minimum(gate, CLAMP)
        return gate * maths.sigmoid(CLAMPED_SLOPE * gate) * (clamp(up, -CLAMP, CLAMP) + 1)
    if activation == "gelu":  # (1 + tanh(z)) / 2 = sigmoid(2z)
        return gate * maths.sigmoid(sqrt(8 / pi) * gate * fma(gate * gate, 0.044715, 1)) * up
    return maths.silu(gate) * up


def rms_norm(isa: Isa, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    out = empty(*x.shape)
    run(isa, [Launch(isa, _rms_norm, len(x), x, norm, residual, out)])
    return out


def _rms_norm(isa: Isa, token: Value, x: Array, norm: Record, residual: Array | None, out: Array) -> None:
    factor = maths.inverse_rms(x[token], norm.eps)
    for part in strips(x.shape[1]):
        y = x[token, part] * factor * norm.weight[part]
        out[token, part] = y if residual is None else y + residual[token, part]
