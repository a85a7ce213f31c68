"""Follows tensors, their views and in-place writes, and says which value each one shows now."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from pyro_devguide.capture.ir.builder import Builder
from pyro_devguide.capture.ir.tape import Input, Shape, Uncapturable, Value, Window, row_major
from pyro_devguide.capture.ir.windows import positions
from pyro_devguide.capture.record import frames

aten = torch.ops.aten
storage_address = torch._C._storage_address  # type: ignore[attr-defined]

COMPUTED_OUTSIDE = "a tensor that needs gradients was computed outside the step"
_LARGEST_KEPT = 16  # Elements.

Region = tuple[Shape, Shape, int]  # Shape, strides and offset.


def span(tensor: Tensor) -> Tensor:
    """The memory that ``tensor`` reaches, as a contiguous tensor that shares it."""
    if tensor.is_contiguous():
        return tensor
    reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach,), (1,))


def memory_order(tensor: Tensor) -> Shape | None:
    """The permutation that makes ``tensor`` contiguous; None if it already is."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not tensor.permute(order).is_contiguous():
        raise Uncapturable("an operator returned a tensor with gaps in its memory")
    return order


class Cell:
    """The contents of one tensor's memory: a value, with later writes laid over it as patches.

    Patches are merged only when a read needs it, so a loop that fills a buffer row by row
    becomes one scatter, and its rows can still be computed as a batch.
    """

    __slots__ = ("base", "dtype", "frozen", "owners", "patches", "pin", "size", "start")

    def __init__(self, base: Value, memory: Tensor) -> None:
        self.base, self.dtype = base, memory.dtype
        self.size, self.start = memory.numel(), memory.storage_offset()
        self.patches: list[tuple[Region, Value]] = []
        self.owners: Any = None  # For each element, the number of the patch over it, or -1.
        self.frozen = False
        self.pin: object = None

    @property
    def differentiable(self) -> bool:
        return self.base.differentiable or any(v.differentiable for _, v in self.patches)

    def read(self, region: Region, builder: Builder) -> Window:
        shape, strides, offset = region
        if self.patches:
            owners = self.owners[positions(*region)]
            if owners.min() == owners.max() >= 0:
                place, value = self.patches[owners.flat[0]]
                if place[1] == row_major(place[0]):
                    return _window(value, shape, strides, offset - place[2])
                if place == region:
                    return _window(value, shape, row_major(shape), 0)
            if owners.max() >= 0:
                self.settle(builder)
        return _window(self.base, shape, strides, offset)

    def write(self, region: Region, value: Value, builder: Builder) -> None:
        """``value`` holds the new elements of ``region`` in row-major order, or one for all."""
        shape, strides, _ = region
        if strides == row_major(shape) and math.prod(shape) == self.size:
            self.base, self.patches = value, []
            return
        where = positions(*region)
        if self.patches and (owner := self.owners[where].max()) >= 0:
            if self.patches[owner][0] == region:
                self.patches[owner] = (region, value)
                return
            self.settle(builder)
        if not self.patches:
            self.owners = np.full(self.size, -1, dtype=np.int32)
        self.owners[where] = len(self.patches)
        self.patches.append((region, value))

    def settle(self, builder: Builder) -> None:
        """Merge the patches into the base."""
        if not self.patches:
            return
        where = np.concatenate([positions(*region).ravel() for region, _ in self.patches])
        index = builder.constant(torch.from_numpy(where).to(self.base.device))
        pieces = [_window(value, r[0], row_major(r[0]), 0) for r, value in self.patches]
        self.base = builder.call(
            aten.index_put.default,
            _window(self.base, (self.size,), (1,), 0),
            (_window(index, where.shape, (1,), 0),),
            builder.concat(pieces, where.shape),
            shape=(self.size,),
        ).value
        self.patches = []


def _window(value: Value, shape: Shape, strides: Shape, offset: int) -> Window:
    if not value.shape:  # One number stands for a whole block of it.
        return Window(value, shape, (0,) * len(shape), 0, False)
    return Window(value, shape, strides, offset, False)


class Memory:
    """Maps live tensors to cells.

    Tensors made during the run are known by their storage, which covers all their views. Those
    from outside are known by identity, since a batch and the data set it was cut from share a
    storage yet are different inputs. ``inherited`` has, by id, where each of them was first used
    that came with a history in autograd.
    """

    def __init__(self, builder: Builder, closed: bool) -> None:
        self.builder, self._closed = builder, closed
        self.inherited: dict[int, str] = {}
        self._by_storage: dict[int, Cell] = {}
        self._by_identity: dict[int, tuple[Cell, Tensor]] = {}
        self._outside: dict[Cell, tuple[Value, Tensor]] = {}
        self._originals: dict[Cell, Tensor] = {}

    def cell(self, tensor: Tensor) -> Cell:
        if known := self._by_identity.get(id(tensor)):
            return known[0]
        if tensor.layout is not torch.strided:
            raise Uncapturable("it computes with a sparse tensor other than through cdist")
        if cell := self._by_storage.get(storage_address(tensor)):
            return cell
        if not self._closed:
            return self.admit(tensor, Input(tensor))
        cell = Cell(self.builder.constant(span(tensor)), span(tensor))
        self._by_identity[id(tensor)] = (cell, tensor)
        return cell

    def admit(self, tensor: Tensor, source: Input, varies: bool = False) -> Cell:
        """Make a tensor from outside an input of the tape."""
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Uncapturable(f"it computes with a {type(tensor).__name__}")
        if source.part and source.tensor.requires_grad:
            raise Uncapturable(COMPUTED_OUTSIDE)
        if tensor.grad_fn is not None:
            self.inherited[id(tensor)] = frames.user_line()
        memory = span(tensor.detach())
        value = Value(tuple(memory.shape), tensor.dtype, tensor.device)
        value.differentiable = tensor.requires_grad and not self._closed
        value.varies = varies or tensor.requires_grad
        cell = Cell(value, memory)
        self.builder.tape.inputs[value] = source
        self._outside[cell] = (value, memory)
        self._by_identity[id(tensor)] = (cell, tensor)
        return cell

    def create(self, tensor: Tensor, value: Value) -> None:
        cell = self._by_storage[storage_address(tensor)] = Cell(value, tensor)
        # Either keeps the address from being reused. A weak reference also frees the data.
        cell.pin = (
            tensor if cell.size <= _LARGEST_KEPT else StorageWeakRef(tensor.untyped_storage())
        )

    def create_beside(self, view: Tensor, value: Value, source: Tensor) -> None:
        """Track a view in another dtype as a copy, which is right until either is written."""
        cell = Cell(value, view)
        cell.frozen = self.cell(source).frozen = True
        self._by_identity[id(view)] = (cell, view)

    def alias(self, view: Tensor, source: Tensor) -> None:
        cell = self.cell(source)
        if id(source) in self._by_identity:
            self._by_identity[id(view)] = (cell, view)

    def is_outside(self, tensor: Tensor) -> bool:
        cell = self.cell(tensor)
        return (
            cell in self._outside and self.builder.tape.inputs[self._outside[cell][0]][0] is tensor
        )

    def source(self, tensor: Tensor) -> Tensor | None:
        """The tensor from outside whose memory this one shares, if any."""
        known = self._by_identity.get(id(tensor))
        if known is None:
            return None if storage_address(tensor) in self._by_storage else tensor
        outside = self._outside.get(known[0])
        return None if outside is None else self.builder.tape.inputs[outside[0]].tensor

    def read(self, tensor: Tensor, tracked: bool = False) -> Window:
        """What ``tensor`` shows now. Gradients pass through it only if it is ``tracked``."""
        shape = tuple(tensor.shape)
        if 0 in shape:
            return _window(self.builder.number(0, tensor.dtype, tensor.device), shape, (), 0)
        cell = self.cell(tensor)
        if not cell.patches and cell.base.shape == shape and (not shape or tensor.is_contiguous()):
            window = cell.base.whole()
        else:
            window = cell.read(_region(tensor, cell), self.builder)
        if not window.value.differentiable:
            return window
        attached = tracked and (not tensor.is_leaf or self.is_outside(tensor))
        return window if attached else Window(*window[:4], True)

    def prepare_write(self, tensor: Tensor) -> None:
        """Call before ``tensor`` changes."""
        cell = self.cell(tensor)
        if cell.frozen:
            raise Uncapturable("it writes to memory that is also viewed as another dtype")
        if cell in self._outside and cell not in self._originals:
            value, memory = self._outside[cell]
            if value.differentiable:
                raise Uncapturable("it changes a parameter in place")
            self._originals[cell] = memory.clone()

    def write(self, tensor: Tensor, value: Value) -> None:
        cell = self.cell(tensor)
        cell.write(_region(tensor, cell), value, self.builder)

    def finish(self) -> None:
        """Put the final contents of changed inputs on the tape."""
        if not self._originals:
            return
        starts, ends = np.sort([_extent(memory) for _, memory in self._outside.values()], axis=0).T
        for cell in self._originals:
            value, memory = self._outside[cell]
            start, end = _extent(memory)
            if (
                not self._closed
                and starts.searchsorted(end) - ends.searchsorted(start, "right") > 1
            ):
                raise Uncapturable("it changes a tensor that shares memory with another")
            cell.settle(self.builder)
            self.builder.tape.writes[value] = _window(cell.base, *value.whole()[1:4])

    def undo(self) -> None:
        """Give changed inputs their old contents."""
        for cell, original in self._originals.items():
            self._outside[cell][1].copy_(original)


def _extent(memory: Tensor) -> tuple[int, int]:
    return memory.data_ptr(), memory.data_ptr() + memory.nbytes


def _region(tensor: Tensor, cell: Cell) -> Region:
    shape, strides = tuple(tensor.shape), tensor.stride()
    if 1 in shape:
        strides = tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))
    return shape, strides, int(tensor.storage_offset() - cell.start)
