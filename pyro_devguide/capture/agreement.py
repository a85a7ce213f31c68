"""Decides whether two ways of computing a step differ by more than rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import Node, Tape

aten = torch.ops.aten

_TF32_EPS = 2.0**-10
# Batching turns the products with a vector, which keep all their bits, into those of matrices.
_PRODUCTS = {
    getattr(aten, name).default
    for name in ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
}
_NUDGES = 12  # At most. They stop as soon as they have explained every difference.


def precision(dtypes: Iterable[torch.dtype]) -> float:
    """The rounding error of the coarsest floating-point type."""
    return max((torch.finfo(d).eps for d in dtypes if d.is_floating_point), default=0.0)


def precision_of(tape: Tape) -> float:
    """Turning TF32 off for a check would not do, since a compiled step keeps the choice."""
    eps = precision({v.dtype for node in tape.nodes for v in node.outputs if v is not None})
    return max(eps, _TF32_EPS) if any(map(_may_use_tf32, tape.nodes)) else eps


def _may_use_tf32(node: Node) -> bool:
    value = node.outputs[0]
    if value is None or value.dtype is not torch.float32 or value.device.type == "cpu":
        return False
    if node.op in _PRODUCTS:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    cudnn: Any = torch.backends.cudnn
    return node.op is aten.convolution.default and cudnn.conv.fp32_precision == "tf32"


def agree(
    run: Callable[[], Sequence[Tensor]],
    expected: Sequence[Tensor],
    parameters: Sequence[Tensor],
    eps: float,
    loss: int | None = None,
) -> bool:
    """Whether ``run()`` gives ``expected``.

    Near an optimum a gradient is what is left after large terms cancel, and no fixed tolerance
    suits. So a difference is also accepted if nudging ``parameters`` by a few roundings moves
    the result as much. A nudge does not move the result at index ``loss``, which may cancel to
    zero there; but that is in nats, and so has a scale.
    """
    actual = [t.detach().cpu() for t in run()]
    pairs = enumerate(zip(actual, expected, strict=True))
    excess = [_excess(a, e.detach().cpu(), eps, least=float(i == loss)) for i, (a, e) in pairs]
    originals = [p.clone() for p in parameters]
    generator = torch.Generator().manual_seed(0)
    try:
        for _ in range(_NUDGES):
            if not any(excess):
                break
            for p, original in zip(parameters, originals, strict=True):
                noise = torch.randn(p.shape, generator=generator, device="cpu").to(p)
                p.copy_(original + 4 * eps * (original.abs() + 1) * noise)
            moved = [_excess(n.detach().cpu(), a, 0.0) for n, a in zip(run(), actual, strict=True)]
            excess = [
                0.0 if e <= 4 * m < torch.inf else e for e, m in zip(excess, moved, strict=True)
            ]
    finally:
        for p, original in zip(parameters, originals, strict=True):
            p.copy_(original)
    return not any(excess)


def _excess(actual: Tensor, expected: Tensor, eps: float, least: float = 0.0) -> float:
    """The largest difference among those that exceed the tolerance."""
    if not expected.numel():
        return 0.0
    actual, expected = actual.reshape(-1).double(), expected.reshape(-1).double()
    size = expected.abs().nan_to_num(0.0, 0.0).clamp(min=least)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0.0)
    return float((difference * (difference > eps**0.5 * (size + 0.01 * size.max()))).max())
