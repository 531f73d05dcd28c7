"""A Triton matmul for Hopper that applies ReLU², or its derivative, before it stores a tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_ROWS, _COLUMNS, _DEPTH = 128, 256, 64


def relu2_matmul(x: Tensor, weight: Tensor, squares: Tensor | None) -> Tensor:
    """With p = x·weightᵀ: relu(p)², or, given the forward pass's `squares`, 2·√squares·p."""
    (rows, depth), columns = x.shape, len(weight)
    out = x.new_empty(rows, columns)
    tiles_across = triton.cdiv(columns, _COLUMNS)
    tiles = triton.cdiv(rows, _ROWS) * tiles_across
    programs, half_tile = _multiprocessors(x.device), [_ROWS, _COLUMNS // 2]
    _kernel[(min(programs, tiles),)](
        TensorDescriptor.from_tensor(x, [_ROWS, _DEPTH]),
        TensorDescriptor.from_tensor(weight, [_COLUMNS, _DEPTH]),
        None if squares is None else TensorDescriptor.from_tensor(squares, half_tile),
        TensorDescriptor.from_tensor(out, half_tile),
        tiles,
        tiles_across,
        triton.cdiv(depth, _DEPTH),
        programs,
        _ROWS,
        _COLUMNS,
        _DEPTH,
        num_warps=8,
        num_stages=4 if squares is None else 3,  # as many as leave room for the half tiles
    )
    return out


def _multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


# One build serves any number of rows, so the preflight checks the very code that trains.
@triton.jit(do_not_specialize=["tiles"])  # type: ignore[untyped-decorator]
def _kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    squares: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    tiles: int,
    TILES_ACROSS: tl.constexpr,
    SLICES: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program walks over its share of the tiles, and loads the next while it stores one.

    Neighbouring programs share their rows of `x`, and the weight stays in L2. The descriptors read
    zeros beyond an edge, and write nothing there.
    """
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        row, column = tile // TILES_ACROSS * ROWS, tile % TILES_ACROSS * COLUMNS
        product = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for part in range(SLICES):
            left, right = x.load([row, part * DEPTH]), weight.load([column, part * DEPTH])
            product = tl.dot(left, right.T, product)

        # In halves, since a whole tile would take a stage's worth of shared memory.
        halves = tl.split(tl.permute(tl.reshape(product, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for side in tl.static_range(2):
            start = column + side * (COLUMNS // 2)
            if squares is None:
                relu = tl.maximum(halves[side], 0.0, propagate_nan=tl.PropagateNan.ALL)
                result = relu * relu
            else:
                result = 2 * tl.sqrt(squares.load([row, start]).to(tl.float32)) * halves[side]
            out.store([row, start], result.to(out.dtype))
