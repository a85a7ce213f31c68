"""A backend for ``opt_einsum`` that multiplies and adds in log space.

Pyro's own takes logarithms with a custom gradient, which a recording cannot keep.
"""

from __future__ import annotations

import torch
from pyro.ops.einsum.util import Tensordot
from torch import Tensor

_IMPOSSIBLE = -1e30  # A sum of nothing but -inf would have a NaN gradient.


def einsum(equation: str, *operands: Tensor) -> Tensor:
    inputs, output = equation.split("->")
    summed = sorted(set(inputs) - set(output) - {","})
    order = [*output, *summed]
    terms = []
    for dims, operand in zip(inputs.split(","), operands, strict=True):
        sizes = dict(zip(dims, operand.shape, strict=True))
        operand = operand.permute([dims.index(dim) for dim in order if dim in sizes])
        terms.append(operand.reshape([sizes.get(dim, 1) for dim in order]))
    total = sum(terms[1:], terms[0])
    return total.clamp(min=_IMPOSSIBLE).flatten(len(output)).logsumexp(-1) if summed else total


transpose = torch.permute
tensordot = Tensordot(einsum)
