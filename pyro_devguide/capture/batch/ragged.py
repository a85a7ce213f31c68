"""Batches nodes that differ in shape, as those of groups of unequal size do.

An elementwise operator does not care about shapes, so the batch is all elements end to end. A
reduction over trailing dimensions, or a matrix-vector product, is then a sum by segment.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.batch.operands import Operands, Results
from pyro_devguide.capture.ir.tape import CONCAT, Node, Shape

aten = torch.ops.aten
_SUMS = {aten.sum.default, aten.sum.dim_IntList, aten.mv.default, aten.dot.default}
_ALLS = {aten.all.default, aten.all.dim, aten.all.dims}
_LOSS = aten.binary_cross_entropy_with_logits.default
_MANY_SHAPES, _MANY_NODES = 4, 32  # With fewer, a batch for each shape needs no index.
_LARGEST = 4096  # Elements.


def families(nodes: Sequence[Node]) -> dict[Node, Hashable]:
    """A key for each node that should be batched regardless of its shape."""
    members: dict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        if (role := _role(node.op)) and node.orders == (None,) and role(node):
            numbers = node.args if role is _is_elementwise else ()
            types = (*(w.value.dtype for w in node.operands), node.result.dtype, node.result.device)
            members[id(node.op), numbers, node.kwargs, types].append(node)
    return {
        node: key
        for key, alike in members.items()
        if len(alike) >= _MANY_NODES and len(set(map(_form, alike))) > _MANY_SHAPES
        for node in alike
    }


def is_ragged(batch: Sequence[Node]) -> bool:
    return batch[0].op is not CONCAT and len(set(map(_form, batch))) > 1


def instruction(batch: Sequence[Node], operands: Operands) -> Callable[[Results], list[Tensor]]:
    """Runs a ragged batch. Its one result holds the nodes' results end to end."""
    node, spans = batch[0], list(map(_span, batch))
    readers = [
        operands.concatenated([w.expand(span) for w, span in zip(column, spans, strict=True)])
        for column in zip(*(each.operands for each in batch), strict=True)
    ]
    if _role(node.op) is _is_elementwise:
        return lambda results: node.call(read(results) for read in readers)

    counts = [each.result.size for each in batch]
    lengths = np.repeat([each.operands[0].size // each.result.size for each in batch], counts)
    segments = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths)).to(node.result.device)

    def sums(first: Tensor, second: Tensor | None = None) -> Tensor:
        terms = first if second is None else first * second
        return terms.new_zeros(len(lengths)).index_add(0, segments, terms)

    if node.op in _SUMS:
        return lambda results: [sums(*(read(results) for read in readers))]
    return lambda results: [sums(readers[0](results).logical_not().float()) == 0]


def _form(node: Node) -> tuple:
    return node.args, *(w.shape for w in node.operands)


def _span(node: Node) -> Shape:
    """The shape that all operands broadcast to."""
    return node.result.shape if _role(node.op) is _is_elementwise else node.operands[0].shape


@cache
def _role(op: object) -> Callable[[Node], bool] | None:
    if op in _SUMS or op in _ALLS:
        return _is_reduction
    tagged = torch.Tag.pointwise in getattr(op, "tags", ())
    return _is_elementwise if tagged or op in (_LOSS, aten._to_copy.default) else None


def _is_reduction(node: Node) -> bool:
    operand = node.operands[0]
    exact = (torch.float32, torch.float64) if node.op in _SUMS else (torch.bool,)
    trailing = node.result.size == 1 or node.op is aten.mv.default or node.args[1] in (-1, (-1,))
    sized = bool(operand.shape) and 0 < operand.size <= _LARGEST
    return trailing and sized and operand.value.dtype in exact and not node.kwargs


def _is_elementwise(node: Node) -> bool:
    if node.drawn is not None or (node.op is _LOSS and node.args[4:] != (0,)):  # Or it reduces.
        return False
    # A 0-dim operand of another dtype would promote differently once it had a dimension.
    dtypes = {w.value.dtype for w in node.operands} - {torch.bool}
    here = all(w.value.device == node.result.device for w in node.operands)
    return bool(node.result.shape) and node.result.size <= _LARGEST and len(dtypes) <= 1 and here
