"""Rewrites single calls, as they are recorded, into canonical forms that batch safely."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.ir.builder import Builder, ValueLayout
from pyro_devguide.capture.ir.tape import OPERAND, Node, Value, Window
from pyro_devguide.capture.record import operators
from pyro_devguide.capture.record.memory import Memory, span

aten = torch.ops.aten
_EXACT_AS_TENSORS = {torch.float32, torch.float64, torch.int64}


def admit_constant(memory: Memory, tensor: Tensor) -> None:
    if tensor.numel():
        memory.create(span(tensor), memory.builder.constant(span(tensor)))


def lift_number(
    builder: Builder, node: Node, args: Sequence[Any], overload: Any, read: Mapping[int, Window]
) -> None:
    """Turn ``x * 0.3`` into a product of tensors, which batches with another site's ``x * 0.4``.

    An integer that equals one which was ``read`` from a tensor is taken from that tensor. This
    changes no result, and lets tapes that differ only in that integer share a graph.
    """
    if len(args) != 2:
        return
    place = 1 if isinstance(args[0], Tensor) else 0
    if node.op is aten.pow.Tensor_Scalar and args[1] in operators.CHEAP_EXPONENTS:
        return
    (operand,), dtype = node.operands, torch.result_type(*args)
    if dtype in _EXACT_AS_TENSORS and dtype is operand.value.dtype:
        device = operand.value.device
        if type(args[place]) is int and args[place] in read and operand.value.constant is None:
            number = builder.converted(read[args[place]], dtype, device).whole()
        else:
            number = builder.number(args[place], dtype, device).whole()
        node.op, node.args = overload, (OPERAND, OPERAND)
        node.operands = (operand, number) if place else (number, operand)


def without_masks(recorder: AbstractContextManager, op: Any, args: tuple) -> tuple[Any, tuple]:
    """Replace boolean indices by the positions that they select, so that shapes are fixed."""
    if op.overloadpacket not in operators.INDEXED_BY_LIST:
        return op, args
    if op is aten.index_put.default and len(args[1]) == 1 and not args[2].dim():
        mask = args[1][0]
        if mask.dtype is torch.bool and not any(args[3:]):
            with recorder:  # `x[mask] = number` needs no positions.
                mask = mask[(..., *[None] * (args[0].dim() - mask.dim()))]
            return aten.where.self, (mask, args[2], args[0])
    indices = []
    for index in args[1]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
        else:
            with recorder:
                indices.extend(index.nonzero().unbind(1))
    return op, (args[0], indices, *args[2:])


def as_concat(
    builder: Builder, node: Node, layouts: Sequence[ValueLayout | None]
) -> Sequence[Value | None]:
    """Add a node of many operands. A ``stack`` or ``cat`` is rewritten to read whole batches."""
    if node.op not in (aten.stack.default, aten.cat.default) or not builder.passes.batch:
        return builder.node(node, layouts)
    shape, dtype, device, order = layouts[0]  # type: ignore[misc]
    pieces = [w for w in node.operands if w.size]
    if order or any((w.value.dtype, w.value.device) != (dtype, device) for w in pieces):
        return builder.node(node, layouts)
    dim = (node.args[1] if node.args[1:] else 0) % len(shape)
    to_front = (dim, *(d for d in range(len(shape)) if d != dim))
    if node.op is aten.cat.default and dim:
        pieces = [w.permute(to_front) for w in pieces]
    joined = builder.concat(pieces, tuple(shape[d] for d in to_front))
    return [builder.copy(joined.permute(tuple(map(to_front.index, range(len(shape))))))]


def assigned(memory: Memory, target: Tensor, source: Tensor | float) -> Value:
    """What ``target[...] = source`` writes."""
    builder, shape = memory.builder, tuple(target.shape)
    if not isinstance(source, Tensor):
        return builder.number(source, target.dtype, target.device)
    window = memory.read(source, torch.is_grad_enabled())
    if window.value.constant is not None and source.numel() == 1:
        return builder.constant(source.to(target))
    if (source.dtype, source.device) == (target.dtype, target.device):
        return builder.copy(window.expand(shape))
    return builder.converted(window.expand(shape), target.dtype, target.device)


def updated(builder: Builder, node: Node, target: Tensor) -> Value:
    """What an in-place operator wrote to ``target``. ``node`` is its out-of-place twin."""
    if builder.passes.fold and all(w.value.constant is not None for w in node.operands):
        return builder.constant(target)
    shape, dtype = tuple(target.shape), target.dtype
    # The twin may promote, or return booleans, where the original kept the target's dtype.
    exact = node.op._opname not in ("eq", "ne", "lt", "le", "gt", "ge") and all(
        w.value.dtype in (dtype, torch.bool, torch.int64) for w in node.operands
    )
    (value,) = builder.node(node, [(shape, dtype, target.device, None)])
    window = value.whole()  # type: ignore[union-attr]
    return window.value if exact else builder.converted(window, dtype, target.device)
