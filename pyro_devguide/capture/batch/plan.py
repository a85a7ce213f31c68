"""Runs a tape as ordinary torch code, one call for each batch of like operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.batch import ragged, schedule
from pyro_devguide.capture.batch.operands import Operands, Reader, Results
from pyro_devguide.capture.ir import passes as rewrites
from pyro_devguide.capture.ir.tape import CONCAT, Node, Passes, Value, Window
from pyro_devguide.capture.record.operators import BATCH_BY_THEMSELVES

Instruction = Callable[[Results], Sequence[Any]]


class BatchPlan:
    """A function from input values to ``outputs``, which autograd and vmap can see through.

    ``pools`` maps an input to the smaller ones that lie end to end inside it. ``invoke`` calls an
    operator that runs alone; a tracer gives its own.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Window],
        pools: Mapping[Value, Sequence[Value]],
        passes: Passes,
        invoke: Callable = operator.call,
    ) -> None:
        self._invoke = invoke
        nodes = rewrites.pruned(nodes, outputs)
        if passes.flatten:
            nodes = rewrites.with_flat_sums(nodes, outputs)
        differentiated = rewrites.on_gradient_path(nodes, outputs)
        self._order_free = rewrites.order_free_concats(nodes, outputs)

        places: dict[Value, tuple[Value, int]] = {}
        for pool, members in pools.items():
            _lodge(members, pool, places)
        homes = {value: pool for value, (pool, _) in places.items()}
        batches = (
            schedule.batches(nodes, differentiated, homes)
            if passes.batch
            else [[node] for node in nodes]
        )
        results = [_results_of(batch, places) for batch in batches]
        lone = (w for batch in batches if len(batch) == 1 for w in batch[0].operands
                if batch[0].op is not CONCAT)  # fmt: skip
        self._operands = Operands(places, lone)
        self._steps = [
            (self._instruction(batch), values, _drawn(batch))
            for batch, values in zip(batches, results, strict=True)
        ]
        self._outputs = [self._operands.one(window) for window in outputs]
        self.size = len(batches)

    def run(self, inputs: Mapping[Value, Any], recorded_draws: bool = False) -> list[Any]:
        results: Results = dict(inputs)
        for instruction, values, drawn in self._steps:
            tensors = drawn if drawn and recorded_draws else instruction(results)
            results.update(zip(values, tensors, strict=True))
        return [read(results) for read in self._outputs]

    def _instruction(self, batch: Sequence[Node]) -> Instruction:
        node = batch[0]
        if node.op is CONCAT:
            members = [w for each in batch for w in each.operands]
            in_order = len(batch) > 1 or node not in self._order_free
            read = self._operands.concatenated(members, in_order)
            shape = (len(batch),) * (len(batch) > 1) + node.result.shape
            return lambda results: [read(results).reshape(shape)]
        if len(batch) == 1:
            readers, invoke = list(map(self._operands.one, node.operands)), self._invoke
            return lambda results: node.call((read(results) for read in readers), invoke)
        if ragged.is_ragged(batch):
            return ragged.instruction(batch, self._operands)
        return self._vmapped(batch)

    def _vmapped(self, batch: Sequence[Node]) -> Instruction:
        node, count = batch[0], len(batch)
        outputs = [value for value in node.outputs if value is not None]
        readers: list[Reader] = []
        dims: list[int | None] = []
        for column in zip(*(each.operands for each in batch), strict=True):
            if column.count(column[0]) == count:
                readers.append(self._operands.one(column[0]))
                dims.append(None)
                continue
            read = self._operands.stacked(column)
            if not column[0].shape and node.op is not torch.ops.aten._to_copy.default:
                read = _moved(read, outputs[0].device)  # Only 0-dim tensors may stay on the host.
            readers.append(read)
            dims.append(0)

        call = _batched_call(node, dims, count)

        def instruction(results: Results) -> list[Tensor]:
            tensors = call(*(read(results) for read in readers))
            return [t.to(value.dtype) for t, value in zip(tensors, outputs, strict=True)]

        return instruction


def _batched_call(
    node: Node, dims: Sequence[int | None], count: int
) -> Callable[..., list[Tensor]]:
    """``node``'s operator over ``count`` rows. An operand whose dim is None is shared."""
    if node.op in BATCH_BY_THEMSELVES and node.orders == (None,):
        shape = (count, *node.result.shape)

        def spread(tensor: Tensor, dim: int | None) -> Tensor:
            while dim is not None and tensor.dim() < len(shape):
                tensor = tensor.unsqueeze(1)
            return tensor.expand(shape)

        return lambda *operands: node.call(map(spread, operands, dims))
    call = torch.vmap(lambda _, *each: node.call(iter(each)), (0, *dims), randomness="different")
    return partial(call, torch.empty(count))  # It sizes a batch whose operands are all shared.


def _moved(read: Reader, device: torch.device) -> Reader:
    return lambda results: read(results).to(device)


def _lodge(members: Sequence[Value], home: Value, places: dict[Value, tuple[Value, int]]) -> None:
    start = 0
    for member in members:
        places[member] = (home, start)
        start += member.size


def _results_of(batch: Sequence[Node], places: dict[Value, tuple[Value, int]]) -> list[Value]:
    """The values that running ``batch`` fills: its node's own, or a home for all its nodes'."""
    if len(batch) == 1:
        return [value for value in batch[0].outputs if value is not None]
    homes, is_ragged = [], ragged.is_ragged(batch)
    for column in zip(*(node.outputs for node in batch), strict=True):
        if (first := column[0]) is not None:
            flat = (sum(value.size for value in column),)
            home = Value(
                flat if is_ragged else (len(batch), *first.shape), first.dtype, first.device
            )
            home.differentiable = any(value.differentiable for value in column)
            _lodge(column, home, places)
            homes.append(home)
    return homes


def _drawn(batch: Sequence[Node]) -> Sequence[Tensor] | None:
    if len(batch) == 1 or batch[0].drawn is None:
        return batch[0].drawn
    return [torch.stack(column) for column in zip(*(node.drawn for node in batch), strict=True)]  # type: ignore[misc]
