"""The operands that a kernel accepts only within bounds.

Outside them, compiled code takes the process down, and a CUDA kernel trips an assert that leaves
the GPU unusable. So a graph replaces such values and is then not valid, and the eager step that
follows looks at them on the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_devguide.capture.ir.builder import Builder
from pyro_devguide.capture.ir.tape import Node, Window
from pyro_devguide.capture.record.noise import Interceptor

aten = torch.ops.aten


class Domain(NamedTuple):
    """The range within which an operator accepts one of its operands.

    ``operand`` counts among the tensors of a call. Both bounds are allowed.
    """

    operand: int
    low: float
    high: float
    ignored: int | None = None  # An index that is allowed too.


def _along_dim(args: Sequence[Any]) -> list[Domain]:
    return [Domain(1, 0, (args[0].shape or (1,))[args[1]] - 1)]


def _by_list(args: Sequence[Any]) -> list[Domain]:
    found, dim = [], 0
    for place, index in enumerate(args[1]):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None:
            operand = 1 + sum(each is not None for each in args[1][:place])
            found.append(Domain(operand, -args[0].size(dim), args[0].size(dim) - 1))
        dim += 1
    return found


_RULES: dict[str, Callable[[Sequence[Any]], list[Domain]]] = {
    "gather index_select index_add index_copy index_reduce": _along_dim,
    "scatter scatter_add scatter_reduce": _along_dim,
    "index_fill": lambda a: [d._replace(low=-d.high - 1) for d in _along_dim(a)],
    "index index_put _index_put_impl": _by_list,
    "take put": lambda a: [Domain(1, -a[0].numel(), a[0].numel() - 1)],
    "embedding _embedding_bag _embedding_bag_forward_only": lambda a: [Domain(1, 0, len(a[0]) - 1)],
    "embedding_dense_backward": lambda a: [Domain(1, 0, a[2] - 1)],
    "nll_loss_forward nll_loss2d_forward": lambda a: [Domain(1, 0, _classes(a[0]) - 1, a[4])],
    "nll_loss_backward nll_loss2d_backward": lambda a: [Domain(2, 0, _classes(a[1]) - 1, a[5])],
    "poisson": lambda a: [Domain(0, 0, math.inf)],
    "multinomial": lambda a: [Domain(0, 0, torch.finfo(a[0].dtype).max)],
    "binary_cross_entropy": lambda a: [Domain(0, 0, 1), Domain(1, 0, 1)],
}
_BY_NAME = {name: rule for names, rule in _RULES.items() for name in names.split()}


def _classes(scores: Tensor) -> int:
    return scores.size(min(1, scores.dim() - 1))


def rule_for(op: Any) -> Callable[[Sequence[Any]], list[Domain]] | None:
    """What gives the domains from the arguments of a call, if ``op`` has any."""
    return _BY_NAME.get(op._opname.removesuffix("_")) if op.namespace == "aten" else None


def guard(builder: Builder, node: Node, domains: Sequence[Domain]) -> None:
    """Give ``node`` operands within their domains, and assume that this changed nothing."""
    operands = list(node.operands)
    for domain in domains:
        given = operands[domain.operand]
        is_index = not given.value.dtype.is_floating_point
        # For values other than indices, the CPU's kernels raise an ordinary error.
        if given.value.constant is not None or (not is_index and given.value.device.type == "cpu"):
            continue
        if is_index and domain.ignored is None:
            safe = builder.call(aten.clamp.default, given, *domain[1:3], shape=given.shape)
            builder.assume_equal(given, safe)
        else:
            safe = _replaced(builder, given, domain)
        operands[domain.operand] = safe
    node.operands = tuple(operands)


def _replaced(builder: Builder, given: Window, domain: Domain) -> Window:
    """Clamping would let NaN through."""

    def flags(op: Any, *args: Any) -> Window:
        return builder.call(op, *args, shape=given.shape, dtype=torch.bool)

    above = flags(aten.ge.Scalar, given, domain.low)
    fits = flags(aten.logical_and.default, above, flags(aten.le.Scalar, given, domain.high))
    if domain.ignored is not None:
        fits = flags(aten.logical_or.default, fits, flags(aten.eq.Scalar, given, domain.ignored))
    builder.assume(fits)
    dtype = given.value.dtype
    other = builder.number(min(1, domain.high), dtype, given.value.device).whole()
    return builder.call(aten.where.self, fits, given, other, shape=given.shape, dtype=dtype)


def check(op: Any, args: Sequence[Any]) -> None:
    """Raise an ordinary error if this call would trip an assert on an accelerator."""
    if (rule := rule_for(op)) is None or args[0].is_cpu:
        return
    flat = (t for each in args for t in (each if isinstance(each, list | tuple) else [each]))
    tensors = [each for each in flat if isinstance(each, Tensor)]
    for operand, low, high, ignored in rule(args):
        given = tensors[operand]
        fits = (given >= low) & (given <= high)
        fits = fits if ignored is None else fits | (given == ignored)
        if not fits.all():
            bad = given.cpu()[~fits.cpu()][0].item()
            if given.is_floating_point():
                raise ValueError(f"{op._opname} takes values from {low} to {high}, but got {bad}")
            raise IndexError(f"index {bad} is out of bounds: {op._opname} takes {low} to {high}")


class Checked(Interceptor):
    """Runs `check` before each operator."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check(op, args)
        return op(*args, **(kwargs or {}))
