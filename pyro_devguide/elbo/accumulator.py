"""One flat sum over any number of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least float32: half precision overflows at 65,504."""
    dtype = tensor.dtype
    wide_enough = (dtype.is_floating_point and dtype.itemsize >= 4) or dtype.is_complex
    return tensor if wide_enough else tensor.float()


def summed(tensor: Tensor) -> Tensor:
    """The sum of a tensor's elements, in at least float32."""
    tensor = widened(tensor)
    return tensor.sum() if tensor.dim() else tensor


def total(added: Iterable[Tensor], subtracted: Iterable[Tensor] = ()) -> Tensor:
    """Sum every element of ``added``, less those of ``subtracted``.

    One ``stack`` per device and dtype keeps the depth of the autograd graph constant. The result
    has the widest dtype, on a device that already holds that dtype.
    """
    groups: dict[tuple[torch.device, torch.dtype, bool], list[Tensor]] = defaultdict(list)
    for negative, tensors in enumerate((added, subtracted)):
        for tensor in map(summed, tensors):
            groups[tensor.device, tensor.dtype, bool(negative)].append(tensor)
    sums = []
    for (_, _, negative), group in groups.items():
        value = torch.stack(group).sum()
        sums.append(-value if negative else value)
    if not sums:
        return torch.zeros(())
    result, *rest = sorted(sums, key=lambda value: (-value.dtype.itemsize, value.is_cpu))
    for value in rest:
        result = result + beside(value, result)
    return result


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    """Make ``tensor`` a legal operand for ``other``, without a copy where none is needed."""
    if tensor.device == other.device or (tensor.is_cpu and not tensor.dim()):
        return tensor
    return tensor.to(other.device, widened(other).dtype)
