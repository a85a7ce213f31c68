"""Appends to a tape, sharing equal constants and equal subexpressions as it goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import CONCAT, OPERAND, Node, Passes, Shape, Tape, Value, Window

aten = torch.ops.aten

ValueLayout = tuple[Shape, torch.dtype, torch.device, Shape | None]  # The last is `Node.orders`'.
MANY_OPERANDS = 8  # More than this are read as one stack.
_COMPARED_UP_TO = 32  # Elements; larger constants are rarely repeated.


class Builder:
    """The one way to add values, nodes and assumptions to a tape."""

    def __init__(self, tape: Tape, passes: Passes) -> None:
        self.tape, self.passes = tape, passes
        self._seen: dict[Any, Any] = {}

    def number(self, number: Any, dtype: torch.dtype, device: torch.device) -> Value:
        key = (repr(number), dtype, device)  # repr tells 0.0 from -0.0, and NaN equals itself.
        if key not in self._seen:
            tensor = torch.tensor(number, dtype=dtype, device=device)
            self._seen[key] = Value((), dtype, device, constant=tensor)
        return self._seen[key]

    def constant(self, tensor: Tensor) -> Value:
        """The present contents of ``tensor``, in row-major order."""
        if tensor.numel() <= 1:
            return self.number(tensor.item() if tensor.numel() else 0, tensor.dtype, tensor.device)
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        value = Value(tuple(copy.shape), copy.dtype, copy.device, constant=copy)
        if copy.numel() > _COMPARED_UP_TO:
            return value
        return self._seen.setdefault((repr(copy.tolist()), copy.dtype, copy.device), value)

    def node(self, node: Node, layouts: Sequence[ValueLayout | None]) -> tuple[Value | None, ...]:
        """Add ``node``, and return its outputs or those of an earlier equal."""
        if self.passes.merge and node.drawn is None:
            key = (id(node.op), node.args, node.kwargs, node.operands, *layouts)
            earlier = self._seen.setdefault(key, node)
            if earlier is not node:
                return earlier.outputs
        differentiable, varies = False, node.drawn is not None
        for value, _, _, _, detached in node.operands:
            differentiable |= value.differentiable and not detached
            varies |= value.varies
        for layout in layouts:
            smooth = (
                differentiable and layout and (layout[1].is_floating_point or layout[1].is_complex)
            )
            node.outputs += (layout and Value(*layout[:3], node, None, bool(smooth), varies),)
            node.orders += (layout and layout[3],)
        self.tape.nodes.append(node)
        return node.outputs

    def call(self, op: Any, *args: Any, shape: Shape, dtype: torch.dtype | None = None) -> Window:
        """Add a call that the user's code did not make. Windows stand for tensors."""
        operands: list[Window] = []

        def template(item: Any) -> Any:
            if isinstance(item, Window):
                operands.append(item)
                return OPERAND
            return tuple(map(template, item)) if type(item) is tuple else item

        node = Node(op, template(args), (), tuple(operands))
        return self._single(node, shape, dtype or operands[0].value.dtype)

    def concat(self, windows: Sequence[Window], shape: Shape) -> Window:
        return self._single(Node(CONCAT, (), (), tuple(windows)), shape, windows[0].value.dtype)

    def copy(self, window: Window) -> Value:
        """A value that holds just the elements of ``window``, in their order."""
        if window == window.value.whole():
            return window.value
        return self.call(aten.clone.default, window, shape=window.shape).value

    def converted(self, window: Window, dtype: torch.dtype, device: torch.device) -> Value:
        options = (("dtype", dtype), ("device", device))
        node = Node(aten._to_copy.default, (OPERAND,), options, (window,))
        return self.node(node, [(window.shape, dtype, device, None)])[0]  # type: ignore[return-value]

    def assume(self, flags: Window) -> None:
        """Make the tape valid only while all of ``flags`` are true."""
        if any(flags.strides):
            flags = self.call(aten.all.default, flags, shape=())
        self.tape.assumptions[Window(flags.value, (), (), flags.offset, False)] = None

    def assume_equal(self, first: Window, second: Window) -> None:
        self.assume(self.call(aten.eq.Tensor, first, second, shape=first.shape, dtype=torch.bool))

    def assume_shows(self, window: Window, expected: Tensor) -> None:
        if expected.dtype is torch.bool and expected.numel() == 1 and expected.item():
            self.assume(window)
        else:
            self.assume_equal(window, self.constant(expected).whole().expand(window.shape))

    def _single(self, node: Node, shape: Shape, dtype: torch.dtype) -> Window:
        (value,) = self.node(node, [(shape, dtype, node.operands[0].value.device, None)])
        return value.whole()  # type: ignore[union-attr]
