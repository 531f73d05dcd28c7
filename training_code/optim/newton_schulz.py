"""Newton–Schulz iterations, which push a batch of matrices' singular values towards 1.

Each round with coefficients (a, b, c) takes X to (a + bS + cS²)X, where S = XXᵀ is formed on the
matrices' shorter side. The caller first scales them to a spectral norm of at most 1.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Coefficients = Sequence[tuple[float, float, float]]


def newton_schulz(x: Tensor, coefficients: Coefficients) -> Tensor:
    """Two long matmuls and one square one a round. Safe in bfloat16."""
    tall = x.size(1) > x.size(2)
    for a, b, c in coefficients:
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((x, factor) if tall else (factor, x)), beta=a)
    return x


def gram_newton_schulz(x: Tensor, coefficients: Coefficients) -> Tensor:
    """The same with two long matmuls in all. It needs float32.

    Every factor is a polynomial in the first S, so the rounds can run on S alone and meet X once
    at the end. Rounding errors in S grow by a² a round, which bfloat16 cannot afford.
    """
    tall = x.size(1) > x.size(2)
    gram, product = x.mT @ x if tall else x @ x.mT, None
    for done, (a, b, c) in enumerate(coefficients, start=1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else product @ factor
        if done < len(coefficients):
            gram = factor @ gram @ factor
    if product is None:
        return x
    return x @ product if tall else product.mT @ x


def symmetric_newton_schulz(x: Tensor, coefficients: Coefficients) -> Tensor:
    """The same for large matrices on a CPU, one at a time. S and S² take two thirds of the work."""
    tall, results = x.size(1) > x.size(2), []
    for matrix in x.mT.contiguous() if tall else x:  # torch would copy a transposed left side
        for a, b, c in coefficients:
            factor = _times_transpose(_times_transpose(matrix), alpha=c, beta=b)
            matrix = torch.addmm(matrix, factor, matrix, beta=a)
        results.append(matrix.T if tall else matrix)
    return torch.stack(results)


def _times_transpose(x: Tensor, **scales: float) -> Tensor:
    """`x @ x.T`, or `addmm` of that and a symmetric `x`. Blocks under the diagonal are copied."""
    out, height = x.new_empty(len(x), len(x)), math.ceil(len(x) / 3)
    for start in range(0, len(x), height):
        end = start + height
        rows, columns = x[start:end], x[start:].T
        block = rows[:, start:].addmm(rows, columns, **scales) if scales else rows @ columns
        out[start:end, start:], out[end:, start:end] = block, block[:, height:].T
    return out
