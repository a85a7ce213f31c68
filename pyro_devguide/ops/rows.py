"""One canonical form for sparse matrices, made of dense tensors, and what works on both kinds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from pyro_devguide.ops.blocks import block_size, offsets_of, spans


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows whose columns are sorted and distinct.

    ``len``, ``shape``, ``device`` and slicing by rows mean what they do for a dense matrix.
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def from_entries(
        cls, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> SparseRows:
        """Gather entries given in any order, adding up those that share a place."""
        height, width = shape
        keys = rows * width + columns
        if not bool((keys[1:] > keys[:-1]).all()):
            keys, order = keys.sort(stable=True)
            keys, slots = keys.unique_consecutive(return_inverse=True)
            values = values.new_zeros(len(keys)).index_add_(0, slots, values[order])
            columns = torch.empty_like(keys).scatter_(0, slots, columns[order])
        row_starts = torch.arange(height + 1, device=keys.device) * width
        offsets = torch.searchsorted(keys, row_starts)
        return cls(offsets, columns.contiguous(), values.contiguous(), width)

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __getitem__(self, span: slice) -> SparseRows:
        entries = self.entries_in(span)
        offsets = self.offsets[span.start : span.stop + 1] - entries.start
        return SparseRows(offsets, self.columns[entries], self.values[entries], self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nnz(self) -> int:
        return self.values.shape[0]

    @cached_property
    def counts(self) -> Tensor:
        """The number of entries in each row."""
        return self.offsets.diff()

    @cached_property
    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.counts, output_size=self.nnz)

    @cached_property
    def keys(self) -> Tensor:
        """The place of each entry in the flattened matrix, ascending."""
        return self.rows * self.width + self.columns

    def entries_in(self, span: slice) -> slice:
        """The positions of the entries in a slice of rows."""
        return slice(int(self.offsets[span.start]), int(self.offsets[span.stop]))

    def entries_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For every entry of the listed rows: its row's index in that list, and its position."""
        counts = self.counts[rows]
        owner = torch.repeat_interleave(counts)
        shifts = self.offsets[rows] - (counts.cumsum(0) - counts)
        return owner, shifts.index_select(0, owner) + torch.arange(len(owner), device=self.device)

    def take(self, rows: Tensor) -> SparseRows:
        _, positions = self.entries_of(rows)
        columns, values = (x.index_select(0, positions) for x in (self.columns, self.values))
        return SparseRows(offsets_of(self.counts[rows]), columns, values, self.width)

    def transposed(self) -> SparseRows:
        keys = self.columns.int() if self.width < 2**31 else self.columns  # Sorts twice as fast.
        order = keys.argsort(stable=True)
        rows, values = (x.index_select(0, order) for x in (self.rows, self.values))
        offsets = offsets_of(self.columns.bincount(minlength=self.width))
        return SparseRows(offsets, rows, values, len(self))

    def compacted(self) -> tuple[Tensor, SparseRows]:
        """The columns that hold an entry, and this matrix without the others."""
        used, columns = self.columns.unique(return_inverse=True)
        return used, replace(self, columns=columns, width=len(used))

    def only(self, kept: Tensor) -> SparseRows:
        """This matrix with only the entries that a mask keeps."""
        offsets = offsets_of(kept.long())[self.offsets]
        return SparseRows(offsets, self.columns[kept], self.values[kept], self.width)

    def split(self, chosen: Tensor) -> tuple[Tensor, SparseRows]:
        """The columns that a mask chooses as a dense matrix, and the remaining entries."""
        in_chosen = chosen[self.columns]
        part = self.only(in_chosen)
        part = replace(part, columns=chosen.cumsum(0)[part.columns] - 1, width=int(chosen.sum()))
        return part.to_dense(), self.only(~in_chosen)

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(self.shape)
        dense[self.rows, self.columns] = self.values
        return dense


Matrix = Tensor | SparseRows
SomeRows = TypeVar("SomeRows", bound=Matrix)  # For functions that return the kind they are given.


def stored(x: Matrix) -> Tensor:
    """The numbers that a matrix holds."""
    return x.values if isinstance(x, SparseRows) else x


def squared_norms(x: Matrix) -> Tensor:
    if isinstance(x, SparseRows):
        return x.values.new_zeros(len(x)).index_add_(0, x.rows, x.values.square())
    norms = x.new_zeros(len(x))
    size = block_size(x.device)
    for columns in spans(x.shape[1], size):
        for rows in spans(len(x), size // (columns.stop - columns.start)):
            norms[rows] += x[rows, columns].square().sum(1)
    return norms


def find(ascending: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Where each wanted number is in a sorted list, or would go, and whether it is there."""
    slots = torch.searchsorted(ascending, wanted)
    return slots, torch.searchsorted(ascending, wanted, right=True) > slots


def elements(x: Matrix, rows: Tensor, columns: Tensor) -> Tensor:
    """``x[rows, columns]``, implicit zeros included."""
    if isinstance(x, Tensor):
        return x[rows, columns]
    if not x.nnz:
        return x.values.new_zeros(len(rows))
    slots, found = find(x.keys, rows * x.width + columns)
    return x.values[slots * found].where(found, 0)


def narrowed(x: SomeRows, y: Matrix) -> tuple[SomeRows, Matrix]:
    """Drop the columns that neither of two sparse matrices uses, if those are the majority.

    From here on a table with one number per column is no larger than the inputs.
    """
    if isinstance(x, Tensor) or isinstance(y, Tensor) or x.width <= x.nnz + y.nnz:
        return x, y
    used, columns = torch.cat([x.columns, y.columns]).unique(return_inverse=True)
    return (
        replace(x, columns=columns[: x.nnz], width=len(used)),
        replace(y, columns=columns[x.nnz :], width=len(used)),
    )


def dense_if_smaller(x: Matrix) -> Matrix:
    """Densify a matrix so full that its indices take more room than its zeros would."""
    return x.to_dense() if isinstance(x, SparseRows) and 4 * x.nnz >= len(x) * x.width else x
