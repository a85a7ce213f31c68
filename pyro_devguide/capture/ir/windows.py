"""Reads strided windows out of a tensor with plain views, whose gradients are cheap."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from pyro_devguide.capture.ir.tape import Shape, row_major

Steps = list[tuple[str, tuple]]  # Tensor methods and their arguments, to be applied in turn.
View = Callable[[Any], Any]


def positions(shape: Shape, strides: Shape, offset: int) -> np.ndarray:
    """The place in memory of each element."""
    where = np.asarray(offset, dtype=np.int64)
    for size, stride in zip(shape, strides, strict=True):
        where = where[..., None] + np.arange(size) * stride
    return where


def view(source: Shape, device: torch.device, shape: Shape, strides: Shape, offset: int) -> View:
    """A function that cuts one window out of a tensor of shape ``source``."""
    compact = _compact(shape, strides)
    steps = _sliced(source, compact, strides, offset)
    if steps is None:
        steps = [*_gathered(source, device, compact, strides, [offset]), ("reshape", (compact,))]
    return partial(_apply, steps + [("expand", (shape,))] * (compact != shape))


def rows(
    source: Shape, device: torch.device, shape: Shape, strides: Shape, offsets: Sequence[int]
) -> View:
    """Like `view`, for several windows that differ only in offset; they come back stacked."""
    gaps = {later - earlier for earlier, later in pairwise(offsets)}
    count = len(offsets)
    if len(gaps) <= 1 and (gap := min(gaps, default=0)) >= 0:
        return view(source, device, (count, *shape), (gap, *strides), offsets[0])
    compact = _compact(shape, strides)
    steps = _gathered(source, device, compact, strides, offsets)
    steps += [("reshape", ((count, *compact),)), ("expand", ((count, *shape),))]
    return partial(_apply, steps)


def _apply(steps: Steps, tensor: Any) -> Any:
    for method, args in steps:
        tensor = getattr(tensor, method)(*args)
    return tensor


def _compact(shape: Shape, strides: Shape) -> Shape:
    """``shape`` before it was expanded."""
    return tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))


def _gathered(
    source: Shape, device: torch.device, shape: Shape, strides: Shape, offsets: Sequence[int]
) -> Steps:
    starts, size = np.asarray(offsets), math.prod(shape)
    if strides == row_major(shape) and not (math.prod(source) % size or (starts % size).any()):
        grid, index = (-1, size), starts // size
    else:
        grid, index = (-1, 1), (starts[:, None] + positions(shape, strides, 0).ravel()).ravel()
    return [("reshape", (grid,)), ("index_select", (0, torch.from_numpy(index).to(device)))]


def _sliced(source: Shape, shape: Shape, strides: Shape, offset: int) -> Steps | None:
    """See the source as a grid in which the window is a box. None if its elements overlap."""
    if shape == source and strides == row_major(shape):
        return []
    dims = sorted((d for d, n in enumerate(shape) if n > 1), key=lambda d: -strides[d])
    runs: list[tuple[int, int]] = []  # Size and stride, with adjoining dimensions merged.
    for d in dims:
        merged = runs.pop()[0] if runs and runs[-1][1] == shape[d] * strides[d] else 1
        runs.append((merged * shape[d], strides[d]))
    if not runs or runs[-1][1] != 1:
        runs.append((1, 1))

    total, reach = math.prod(source), math.prod(runs[0])
    steps: Steps = []
    box = _box(total, runs, offset)
    if box is None and reach <= total:
        start = min(offset, total - reach)
        box = _box(reach, runs, offset - start)
        steps, source = [("reshape", (-1,)), ("narrow", (0, start, reach))], (reach,)
    if box is None:
        return None

    def reshape(target: Shape) -> None:
        nonlocal source
        if target != source:
            if steps and steps[-1][0] == "reshape":
                steps.pop()
            steps.append(("reshape", (target,)))
            source = target

    grid, starts = box
    reshape(grid)
    for d in reversed(range(len(grid))):
        if (size := runs[d][0]) != grid[d]:
            steps.append(
                ("narrow", (d, starts[d], size)) if size > 1 else ("select", (d, starts[d]))
            )
            source = source[:d] + (size,) * (size > 1) + source[d + 1 :]
    if dims != sorted(dims):
        reshape(tuple(shape[d] for d in dims))
        steps.append(("permute", (tuple(map(dims.index, sorted(dims))),)))
        source = tuple(shape[d] for d in sorted(dims))
    reshape(shape)
    return steps


def _box(total: int, runs: list[tuple[int, int]], offset: int) -> tuple[Shape, Shape] | None:
    grid, starts = [], []
    for size, stride in runs:
        start, offset = divmod(offset, stride)
        if total % stride or start + size > total // stride:
            return None
        grid.append(total // stride)
        starts.append(start)
        total = stride
    return tuple(grid), tuple(starts)
