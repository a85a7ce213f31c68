"""Rewrites of a whole tape. Each is one sweep, in time linear in the tape."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from pyro_devguide.capture.ir.builder import MANY_OPERANDS, Builder
from pyro_devguide.capture.ir.tape import (
    CONCAT,
    OPERAND,
    Node,
    Passes,
    Tape,
    Value,
    Window,
    row_major,
)

aten = torch.ops.aten
_SLICE_GRADIENTS = (aten.select_backward.default, aten.slice_backward.default)
_NOT_FINITE = (aten.isnan.default, aten.isinf.default)
_LARGEST_STACKED_TERM = 4096  # Elements. Stacking larger terms costs more than it saves.


def pruned(nodes: Sequence[Node], outputs: Iterable[Window]) -> list[Node]:
    """The nodes that ``outputs`` need, and all draws, so that generators advance alike."""
    needed = {w.value.node for w in outputs}
    kept = []
    for node in reversed(nodes):
        if node in needed or node.drawn is not None:
            needed.update(w.value.node for w in node.operands)
            kept.append(node)
    return kept[::-1]


def upstream(tape: Tape, outputs: Sequence[Window]) -> Tape:
    """The part of ``tape`` that ``outputs`` depend on."""
    needed, nodes = {w.value for w in outputs}, []
    for node in reversed(tape.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(w.value for w in node.operands)
            nodes.append(node)
    inputs = {value: source for value, source in tape.inputs.items() if value in needed}
    noise = {value: drawn for value, drawn in tape.noise.items() if value in needed}
    return Tape(nodes[::-1], inputs, noise, list(outputs))


def assume_reads(tape: Tape, passes: Passes) -> None:
    """Make the tape valid only while Python would read what it read."""
    builder = Builder(tape, passes)
    for window, read in tape.reads.items():
        builder.assume_shows(window, read.value)


def assume_numbers_stay_finite(tape: Tape, passes: Passes) -> str | None:
    """Take checks for NaN or infinity for validation, where they depend on a random operator.

    No other branch may, since its draws cannot be repeated. Returns the line of such a check.
    """
    line = None
    for window, read in list(tape.reads.items()):
        node = window.value.node
        while node is not None and node.op is aten.any.default:
            node = node.operands[0].value.node
        is_check = read.is_flag and node is not None and node.op in _NOT_FINITE and not read.value
        if is_check and any(each.drawn for each in upstream(tape, [window]).nodes):
            Builder(tape, passes).assume_shows(window, tape.reads.pop(window).value)
            line = read.line
    return line


def on_gradient_path(nodes: Sequence[Node], outputs: Iterable[Window]) -> set[Node | None]:
    """The nodes whose backward autograd would run.

    Any other must stay out of their batches: its zero gradient times an infinite slope is NaN.
    """
    reached = {w.value.node for w in outputs if w.carries_gradient}
    for node in reversed(nodes):
        if node in reached:
            reached.update(w.value.node for w in node.operands if w.carries_gradient)
    return reached


def use_counts(nodes: Sequence[Node], outputs: Iterable[Window]) -> Counter[Value]:
    uses = Counter(w.value for node in nodes for w in node.operands)
    uses.update(w.value for w in outputs)
    return uses


def with_flat_sums(nodes: Sequence[Node], outputs: Sequence[Window]) -> list[Node]:
    """Turn ``((a + b) + c) + ...``, which looks like a recurrence, into one sum."""
    uses = use_counts(nodes, outputs)
    terms: dict[Window, list[Window]] = {}
    for node in filter(_is_plain_sum, nodes):
        total = node.result.whole()
        parts = [
            terms.pop(w) if w in terms and uses[w.value] == 1 and w.shape == total.shape else [w]
            for w in node.operands
        ]
        shorter, longer = sorted(parts, key=len)
        longer.extend(shorter)
        terms[total] = longer

    builder = Builder(Tape(), Passes(merge=False))
    long_sums = {w.value.node: t for w, t in terms.items() if len(t) > MANY_OPERANDS}
    for node in nodes:
        if node in long_sums:
            _flatten(node, long_sums[node], uses, builder)
        builder.tape.nodes.append(node)
    return pruned(builder.tape.nodes, outputs)


def _flatten(node: Node, terms: list[Window], uses: Counter[Value], builder: Builder) -> None:
    total = node.result
    dense: list[Window] = []
    slices: list[Any] = []
    for term in terms:
        source = term.value.node
        sliced = source is not None and source.op in _SLICE_GRADIENTS and uses[term.value] == 1
        if sliced and term == term.value.whole() and term.shape == total.shape:
            slices.append(source)
        else:
            dense.append(term.expand(total.shape))
    if slices:  # A recorded backward pass pads the gradient of each `x[i]` to the size of `x`.
        numbered = np.arange(total.size).reshape(total.shape)
        where = np.concatenate([numbered[_key(each)].ravel() for each in slices])
        index = (
            builder.constant(torch.from_numpy(where).to(total.device)).whole().expand(where.shape)
        )
        zeros = builder.number(0, total.dtype, total.device).whole().expand((total.size,))
        pieces = builder.concat([each.operands[0] for each in slices], where.shape)
        summed = builder.call(aten.index_add.default, zeros, 0, index, pieces, shape=(total.size,))
        dense.append(summed._replace(shape=total.shape, strides=row_major(total.shape)))
    if total.size <= _LARGEST_STACKED_TERM or len(dense) <= MANY_OPERANDS:
        stacked = builder.concat(dense, (len(dense), *total.shape))
        node.op, node.args, node.operands = aten.sum.dim_IntList, (OPERAND, (0,)), (stacked,)


def _key(gradient: Node) -> tuple:
    """The index whose gradient this node pads."""
    _, shape, dim, *bounds = gradient.args
    return *[slice(None)] * (dim % len(shape)), slice(*bounds) if bounds[1:] else bounds[0]


def _is_plain_sum(node: Node) -> bool:
    if node.op is not aten.add.Tensor or node.kwargs or node.orders != (None,):
        return False
    place = node.result.dtype, node.result.device
    return place[0] in (torch.float32, torch.float64) and [
        (w.value.dtype, w.value.device) for w in node.operands
    ] == [place, place]


def order_free_concats(nodes: Sequence[Node], outputs: Iterable[Window]) -> set[Node | None]:
    """Concatenations that are only ever reduced to one number, so need no reordering."""
    uses = use_counts(nodes, outputs)
    return {
        operand.value.node
        for node in nodes
        if node.op in (aten.sum.default, aten.all.default)
        or (node.op is aten.sum.dim_IntList and math.prod(node.result.shape) == 1)
        for operand in node.operands
        if operand == operand.value.whole() and uses[operand.value] == 1
        if operand.value.node is not None and operand.value.node.op is CONCAT
    }


def fingerprint(tape: Tape, arguments: Sequence[torch.Tensor]) -> bytes:
    """Equal for two tapes only if they compute the same from the same tensors and noise.

    What their code read into Python may differ.
    """
    digest = hashlib.blake2b()
    numbers: dict[Value | None, int] = {v: i for i, v in enumerate([*tape.inputs, *tape.noise])}
    places = {id(tensor): i for i, tensor in enumerate(arguments)}
    sources = [(places.get(id(t), id(t)), id(part)) for t, part in tape.inputs.values()]

    def describe(windows: Iterable[Window]) -> list[tuple]:
        described = []
        for value, *layout in windows:
            if value not in numbers and value.constant is not None:
                digest.update(value.constant.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
            described.append((numbers.setdefault(value, len(numbers)), *layout))
        return described

    for node in tape.nodes:
        digest.update(repr((id(node.op), node.args, node.kwargs, describe(node.operands))).encode())
        for value in node.outputs:
            numbers.setdefault(value, len(numbers))
    results = [*tape.outputs, *tape.kept, *tape.writes.values()]
    ends = describe([*results, *tape.assumptions, *tape.reads])
    laws = [(noise.law, value.shape) for value, noise in tape.noise.items()]
    digest.update(repr((sources, ends, laws)).encode())
    return digest.digest()
