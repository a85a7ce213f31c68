"""Finds the stretches of a long tape that repeat, so that each is compiled only once.

A recurrence cannot be batched, and unrolled it is too long to compile. But its turns are alike:
cut the tape at places chosen by what stands there, and the pieces come out equal.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pyro_devguide.capture.ir.passes import use_counts
from pyro_devguide.capture.ir.stretches import cut
from pyro_devguide.capture.ir.tape import OPERAND, Input, Node, Tape, Value, Window

_LEAST_REPEATS = 3
_MOST_BODIES = 6


class Stretch(NamedTuple):
    """Consecutive nodes, with what they read from before and what is read after."""

    nodes: Sequence[Node]
    reads: list[Window]
    results: list[Value]


def repeated_stretches(tape: Tape) -> list[list[Stretch]]:
    """Sets of stretches that compute the same function, those that cover most nodes first."""
    ends = [*tape.outputs, *tape.writes.values()]
    uses = use_counts(tape.nodes, ends)
    alike: dict[tuple, list[Stretch]] = defaultdict(list)
    for piece in cut([f"{node.op}{[w.shape for w in node.operands[:3]]}" for node in tape.nodes]):
        nodes = tape.nodes[piece]
        if not any(node.drawn for node in nodes):
            form, stretch = _describe(nodes, uses)
            alike[form].append(stretch)
    repeated = [stretches for stretches in alike.values() if len(stretches) >= _LEAST_REPEATS]
    return sorted(repeated, key=lambda s: -len(s) * len(s[0].nodes))[:_MOST_BODIES]


def body(stretch: Stretch) -> Tape:
    """The stretch as a tape of its own, whose inputs are its reads, made contiguous."""
    inputs = {w: Value(w.shape, w.value.dtype, w.value.device) for w in stretch.reads}
    copies = _Copies()

    def inside(window: Window) -> Window:
        read = _read_for(window)
        if read not in inputs:
            return copies.moved(window)
        return inputs[read].whole() if read == window else window._replace(value=inputs[read])

    nodes = [copies.of(node, list(map(inside, node.operands))) for node in stretch.nodes]
    examples = {
        v: Input(torch.empty(v.shape, dtype=v.dtype, device=v.device)) for v in inputs.values()
    }
    return Tape(nodes, examples, outputs=[copies.moved(v.whole()) for v in stretch.results])


def rolled(tape: Tape, bodies: Sequence[tuple[Callable, Sequence[Stretch]]]) -> Tape:
    """``tape`` with each stretch replaced by one call of its compiled body."""
    calls: dict[Node, Node | None] = {}
    for run, stretches in bodies:
        for nodes, reads, results in stretches:
            call = Node(_Call(run), (OPERAND,) * len(reads), (), tuple(reads), several=True)
            call.outputs, call.orders = tuple(results), (None,) * len(results)
            calls.update(dict.fromkeys(nodes))
            calls[nodes[0]] = call
    copies = _Copies()
    kept = filter(None, (calls.get(node, node) for node in tape.nodes))
    return replace(
        tape,
        nodes=[copies.of(node, list(map(copies.moved, node.operands))) for node in kept],
        outputs=list(map(copies.moved, tape.outputs)),
        writes={value: copies.moved(window) for value, window in tape.writes.items()},
    )


class _Call:
    """A compiled stretch, as an operator that a tape can hold."""

    __name__ = "stretch"

    def __init__(self, run: Callable) -> None:
        self._run = run

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return self._run([tensor.contiguous() for tensor in tensors])


class _Copies:
    """Copies nodes with new outputs, leaving the original tape as it is."""

    def __init__(self) -> None:
        self._values: dict[Value | None, Value | None] = {}

    def moved(self, window: Window) -> Window:
        return Window(self._values.get(window.value) or window.value, *window[1:])

    def of(self, node: Node, operands: Sequence[Window]) -> Node:
        copy = replace(node, operands=tuple(operands))
        copy.outputs = tuple(v and Value(v.shape, v.dtype, v.device, copy) for v in node.outputs)
        self._values.update(zip(node.outputs, copy.outputs, strict=True))
        return copy


def _read_for(window: Window) -> Window:
    """What a stretch is given to read ``window``. A view is free inside it, and a call outside."""
    return window.value.whole() if window.value.size <= 4 * window.size else window


def _describe(nodes: Sequence[Node], uses: Counter[Value]) -> tuple[tuple, Stretch]:
    made = {v: i for i, v in enumerate(v for node in nodes for v in node.outputs) if v is not None}
    reads: dict[Window, int] = {}

    def place(window: Window) -> tuple:
        value = window.value
        if value in made:
            return made[value], *window[1:]
        if value.constant is not None and not value.shape:
            return (window,)
        read = _read_for(window)
        within = () if read == window else window[1:]
        return reads.setdefault(read, len(reads)), read.shape, value.dtype, value.device, within

    calls = tuple(
        (id(node.op), node.args, node.kwargs, node.orders, *map(place, node.operands))
        for node in nodes
    )
    inside = use_counts(nodes, ())
    results = [value for value in made if uses[value] > inside[value]]
    return (calls, *map(made.get, results)), Stretch(nodes, list(reads), results)
