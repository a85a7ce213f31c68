"""Ways to cut work into pieces of bounded size."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Numbers in a work block: about a core's cache on a CPU, and enough to fill an accelerator.
CPU_BLOCK = 2**18
ACCELERATOR_BLOCK = 2**24


def block_size(device: torch.device) -> int:
    return CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK


def spans(length: int, step: int) -> Iterator[slice]:
    """Cover ``range(length)`` with slices of ``step`` items, or of one if ``step`` is 0."""
    step = max(step, 1)
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def weighted_spans(sizes: Tensor) -> Iterator[slice]:
    """Cover items of the given sizes with slices that hold one block, or else one item."""
    ends = sizes.cumsum(0)
    start = 0
    while start < len(sizes):
        limit = ends[start] - sizes[start] + block_size(sizes.device)
        stop = max(int(torch.searchsorted(ends, limit, right=True)), start + 1)
        yield slice(start, stop)
        start = stop


def offsets_of(counts: Tensor) -> Tensor:
    """Where runs of the given lengths start, followed by where the last one ends."""
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def owners(offsets: Tensor, length: int) -> Tensor:
    """The run that each of ``length`` positions lies in."""
    if len(offsets) <= length:
        return torch.repeat_interleave(offsets.diff())
    # Slower, but spends no memory on the runs, of which there may be 10^8.
    positions = torch.arange(length, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
