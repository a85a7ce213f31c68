"""Decides whether two ways of computing a step differ by more than rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import Node, Tape
from pyro_devguide.capture.rounding import Computation, rounding_errors

aten = torch.ops.aten

_TF32_EPS = 2.0**-10
# Batching turns the products with a vector, which keep all their bits, into those of matrices.
_PRODUCTS = {
    getattr(aten, name).default
    for name in ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
}
_TRIALS = 12  # At most. They stop as soon as they have explained every difference.
_ULPS = 4  # The error of a compiler's vector functions, such as its logarithm.


def precision(dtypes: Iterable[torch.dtype]) -> float:
    """The rounding error of the coarsest floating-point type."""
    return max((torch.finfo(d).eps for d in dtypes if d.is_floating_point), default=0.0)


def precision_of(tape: Tape) -> float:
    """Turning TF32 off for a check would not do, since a compiled step keeps the choice."""
    eps = precision({v.dtype for node in tape.nodes for v in node.outputs if v is not None})
    return max(eps, _TF32_EPS) if uses_tf32(tape) else eps


def uses_tf32(tape: Tape) -> bool:
    return any(map(_may_use_tf32, tape.nodes))


def _may_use_tf32(node: Node) -> bool:
    value = node.outputs[0]
    if value is None or value.dtype is not torch.float32 or value.device.type == "cpu":
        return False
    if node.op in _PRODUCTS:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    cudnn: Any = torch.backends.cudnn
    return node.op is aten.convolution.default and cudnn.conv.fp32_precision == "tf32"


def agree(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    eps: float,
    loss: int | None = None,
    reference: Callable[[], Computation] | None = None,
) -> bool:
    """Whether each entry of ``actual`` is that of ``expected``, up to rounding.

    Near an optimum a gradient is what is left after large terms cancel, and no fixed tolerance
    suits. So a difference is also accepted if rounding moves that entry as much. For that,
    ``reference()`` gives a function that computes either side by torch's operators. The result at
    index ``loss`` may cancel to zero; but it is in nats, and so has a scale.
    """
    pairs = zip(actual, expected, strict=True)
    excess = [_excess(*pair, eps, least=float(i == loss)) for i, pair in enumerate(pairs)]
    if reference is not None and any(each.any() for each in excess):
        for errors in islice(rounding_errors(reference(), _ULPS, eps), _TRIALS):
            pairs = zip(excess, errors, strict=True)
            excess = [left.masked_fill(left <= 4 * error.flatten(), 0.0) for left, error in pairs]
            if not any(each.any() for each in excess):
                break
    return not any(each.any() for each in excess)


def _excess(actual: Tensor, expected: Tensor, eps: float, least: float = 0.0) -> Tensor:
    """Each entry's difference, or zero if that is within the tolerance."""
    actual, expected = (each.detach().cpu().reshape(-1).double() for each in (actual, expected))
    if not expected.numel():
        return expected
    size = expected.abs().nan_to_num(0.0, 0.0).clamp(min=least)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0.0)
    return difference.masked_fill(difference <= eps**0.5 * (size + 0.01 * size.max()), 0.0)
