"""Splits unknowns into blocks that share no term of a density, so that each can move on its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Grid(NamedTuple):
    """Some entries of a vector, and their position in each dimension of their site or family."""

    entries: np.ndarray
    positions: np.ndarray


class Blocks(NamedTuple):
    """The block of each entry and term. What no evidence bears on lies in block ``number``."""

    number: int
    of_entries: Tensor
    of_terms: Tensor

    def totals(self, values: Tensor, blocks: Tensor) -> Tensor:
        """The sum of the columns of each block, for each row."""
        return values.new_zeros(len(values), self.number + 1).index_add_(1, blocks, values)


def find_blocks(
    affected: Callable[[np.ndarray], np.ndarray],
    grids: Sequence[Grid],
    size: int,
    is_evidence: np.ndarray,
    device: torch.device,
) -> Blocks:
    """``affected(entries)`` tells which terms change with some of the vector's ``size`` entries.

    Changing the entries whose position has one bit set, and then the others, spells out the
    position that each term follows. A dimension in which a term follows several is not split.
    """
    from scipy.sparse import coo_array, csgraph

    terms = len(is_evidence)
    edges = [np.zeros((2, 0), dtype=np.int64)]  # Nodes are terms, then entries, then units.
    nodes = terms + size
    for entries, positions in grids:
        touched = np.flatnonzero(affected(entries))
        units = np.zeros(len(entries) + len(touched), dtype=np.int64)
        for position in positions:
            if (followed := _followed(affected, entries, position)) is not None:
                both = np.concatenate([position, followed[touched]])
                units = np.unique(units * (both.max() + 1) + both, return_inverse=True)[1]
        edges.append(np.stack([np.concatenate([terms + entries, touched]), nodes + units]))
        nodes += units.max() + 1
    ends = np.concatenate(edges, 1)
    graph = coo_array((np.ones(ends.shape[1], dtype=bool), tuple(ends)), shape=(nodes, nodes))
    total, components = csgraph.connected_components(graph, directed=False)
    informed = np.intersect1d(components[:terms][is_evidence], components[terms : terms + size])
    numbers = np.full(total, len(informed))
    numbers[informed] = np.arange(len(informed))
    blocks = torch.from_numpy(numbers[components]).to(device)
    return Blocks(len(informed), blocks[terms : terms + size], blocks[:terms])


def _followed(
    affected: Callable[[np.ndarray], np.ndarray], entries: np.ndarray, position: np.ndarray
) -> np.ndarray | None:
    followed = None
    for bit in range(int(position.max()).bit_length()):
        is_set = (position >> bit) & 1 == 1
        with_bit, without = affected(entries[is_set]), affected(entries[~is_set])
        if (with_bit & without).any():
            return None
        followed = (0 if followed is None else followed) + (with_bit.astype(np.int64) << bit)
    return followed
