"""Runs a function for real, and follows the axes of its tensors through every operator.

Axes are kept with a tensor's memory, by stride, so views of all kinds need no rules.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from pyro_devguide.calls import tensors_among
from pyro_devguide.capture.axes import rules
from pyro_devguide.capture.axes.classes import Axis, AxisClasses, Dim, Picks, Reading, resized
from pyro_devguide.capture.record.noise import Interceptor

OUTSIDE = "outside"
"""The source of an array that the run neither made nor was told of."""

_MOST_PICKS = 16  # The latest are kept. A recurrence would otherwise gather those of every turn.
_KEEP_A_RANGE = {"add", "sub", "_to_copy", "clone"}


class _Part(NamedTuple):
    """A stretch of a dimension that runs along one axis."""

    stride: int
    size: int
    axis: Axis


@dataclass
class _Block:
    """A tensor's memory. Its ``parts`` come in order of falling stride."""

    parts: list[_Part]
    picks: Picks = field(default_factory=dict)
    sources: frozenset[str] = frozenset()
    is_range: bool = False


class AxisTracer(Interceptor):
    """Gathers ``classes`` of axes, and the last picks of each source ``read_into_python``."""

    def __init__(self) -> None:
        super().__init__()
        self.classes = AxisClasses()
        self.read_into_python: dict[str, Picks] = {}
        self._blocks: dict[StorageWeakRef, _Block] = {}
        self._index_read: int | None = None

    def declare(self, tensor: Tensor, source: str, picks: Picks) -> None:
        """Make a tensor, which shares its memory with no other, a source in its own right."""
        if tensor.layout is torch.strided:
            self._blocks[_key(tensor)] = _Block(
                self._block(tensor).parts, picks, frozenset([source])
            )

    def read(self, tensor: Tensor) -> Reading:
        if tensor.layout is not torch.strided or not tensor.numel():
            return Reading(tuple(tensor.shape), [()] * tensor.dim(), {}, frozenset(), False)
        block = self._block(tensor)
        dims, picked = _window(block, tensor)
        picks = _merged([block.picks, {axis: (at, at) for axis, at in picked}])
        kind = rules.BooleanIndex if tensor.dtype is torch.bool else Reading
        return kind(tuple(tensor.shape), dims, picks, block.sources, block.is_range)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            self._follow(op, args, kwargs or {}, result)
        return result

    def _follow(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name, index_read, self._index_read = op._opname.removesuffix("_"), self._index_read, None
        if name == "_local_scalar_dense":
            reading = self.read(args[0])
            self.read_into_python |= dict.fromkeys(reading.sources, reading.picks)
            self._index_read = result if type(result) is int and not reading.is_range else None
        elif name == "select" and args[2] == index_read:
            self.classes.look_up(self.read(args[0]).dims[args[1]])
        tensors = [each for each in tensors_among([result]) if each.layout is torch.strided]
        if op.is_view or "inplace_view" in map(_tag_name, op.tags):
            if args[0].layout is torch.strided:
                self._block(args[0])
        elif tensors:
            named = {each.name: None for each in op._schema.arguments}
            named |= {**dict(zip(named, args, strict=False)), **kwargs, "out": None}
            readings = {key: self._read_within(item) for key, item in named.items()}
            self._compute(name, readings, tensors, op._schema.is_mutable)

    def _read_within(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._read_within(each) for each in item]
        return self.read(item) if isinstance(item, Tensor) else item

    def _compute(
        self, name: str, arguments: dict[str, Any], results: list[Tensor], writes: bool
    ) -> None:
        items = (x for v in arguments.values() for x in (v if isinstance(v, list) else [v]))
        operands = [x for x in items if isinstance(x, Reading) and not name.startswith("new_")]
        used = [] if name.endswith("_like") else operands
        picks = _merged(each.picks for each in used)
        sources = frozenset[str]().union(*(each.sources for each in used))
        arrays = [each for each in operands if any(each.dims)]
        is_range = name in ("arange", "nonzero") or (
            name in _KEEP_A_RANGE and len(arrays) == 1 and arrays[0].is_range
        )
        for tensor in filter(Tensor.numel, results):
            dims = rules.result_dims(self.classes, name, arguments, operands, tensor.shape)
            if writes:
                block = self._block(tensor)
                incoming = _merged(each.picks for each in used[1:])
                for axis, position in _window(block, tensor)[1]:
                    self.classes.meet(axis, position, incoming)
                block.picks = _merged([block.picks, incoming])
                block.sources, block.is_range = block.sources | sources, is_range
            elif _key(tensor) not in self._blocks:  # Some views do not say that they are.
                self._blocks[_key(tensor)] = _Block(_parts(tensor, dims), picks, sources, is_range)

    def _block(self, tensor: Tensor) -> _Block:
        if (key := _key(tensor)) not in self._blocks:
            base = tensor if tensor._base is None else tensor._base
            is_data = base.numel() > 1 and not base.requires_grad
            self._blocks[key] = _Block(_parts(base, []), sources=frozenset([OUTSIDE] * is_data))
        return self._blocks[key]


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _tag_name(tag: Any) -> str:
    return tag.name


def _parts(tensor: Tensor, dims: Sequence[Dim]) -> list[_Part]:
    """The layout of a new tensor. A dimension of which nothing is known gets a new axis."""
    parts, known = [], [(), *dims][::-1]
    for d, (size, stride) in enumerate(zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True)):
        if size > 1 and stride:
            dim = resized(known[min(d, len(dims))], size) or ((size, object()),)
            for length, axis in reversed(dim):
                parts.append(_Part(stride, length, axis))
                stride *= length
    return sorted(parts, key=lambda part: -part.stride)


def _window(block: _Block, tensor: Tensor) -> tuple[list[Dim], list[tuple[Axis, int]]]:
    """A view's dimensions, and its position on each of the block's axes that it lacks."""
    dims: list[Dim] = [()] * tensor.dim()
    covered: set[_Part] = set()
    for d in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        size, stride, found = tensor.size(d), tensor.stride(d), []
        for part in block.parts if stride else ():
            low = max(stride, part.stride)
            if (length := min(stride * size, part.stride * part.size) // low) > 1:
                # Of an axis that is split, the slowest piece grows with it and stands for it.
                found.append((length, (part.axis, low) if part in covered else part.axis))
                covered.add(part)
        dims[d] = resized(tuple(found), size)
    offset = int(tensor.storage_offset())
    return dims, [(p.axis, offset // p.stride % p.size) for p in block.parts if p not in covered]


def _merged(several: Iterable[Picks]) -> Picks:
    merged: dict[Axis, tuple[int, int]] = {}
    for picks in several:
        for axis, (low, high) in picks.items():
            before = merged.pop(axis, (low, high))
            merged[axis] = min(before[0], low), max(before[1], high)
    return dict(islice(merged.items(), max(0, len(merged) - _MOST_PICKS), None))
