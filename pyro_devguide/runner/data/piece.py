"""Questions about one column's numbers, be they an array, a tensor or a sparse tensor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from pyro_devguide.runner.data.columns import Column


def is_sparse(values: Any) -> bool:
    return isinstance(values, torch.Tensor) and values.layout != torch.strided


class Piece(NamedTuple):
    """A column, and its numbers as an array or a tensor."""

    column: Column
    values: Any

    def entries(self) -> np.ndarray:
        """The numbers that are stored, which for a sparse tensor is not all of them."""
        values = self.values
        values = values.to_sparse_coo().coalesce().values() if is_sparse(values) else values
        return values.double().numpy() if isinstance(values, torch.Tensor) else values

    def rows_where(self, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Which rows hold an entry that passes an elementwise test."""
        flags: Any = test(self.entries())
        flags = flags.any(axis=tuple(range(1, flags.ndim))) if flags.ndim > 1 else flags
        if not is_sparse(self.values):
            return flags
        rows = self.values.to_sparse_coo().coalesce().indices()[0].numpy()
        return np.bincount(rows[flags], minlength=len(self.values)) > 0

    def largest(self) -> float:
        """The largest magnitude, NaN aside."""
        ends = (end.reduce(self.entries(), axis=None, initial=0) for end in (np.fmin, np.fmax))
        return max(abs(float(end)) for end in ends)

    def is_whole(self) -> bool:
        """Whether it holds only whole numbers. A tensor does not count: its dtype was chosen."""
        if isinstance(self.values, torch.Tensor):
            return False
        # The first rows usually settle it.
        stages = (self.values[:100], self.values) if self.values.dtype.kind == "f" else ()
        return all(np.array_equal(values, np.trunc(values)) for values in stages)

    def merged(self, dtype: torch.dtype) -> tuple[float, float] | None:
        """Two values that ``dtype`` makes equal, if that is more than the chance of a long list."""
        if dtype == torch.float64:
            return None
        entries = self.entries().ravel()
        sample = entries[:10_000][np.isfinite(entries[:10_000])].astype(np.float64)
        if not len(sample):
            return None
        # Where the dtype's steps are long beside the spread of the values, any pair counts.
        is_coarse = abs(sample).max() * torch.finfo(dtype).eps > min(1, 1e-4 * sample.std())
        values = np.unique(entries if is_coarse else sample).astype(np.float64)
        rounded = torch.from_numpy(values).to(dtype)
        differ = np.diff(values) > 1e-14 * abs(values[1:])  # Unlike 0.3 and 0.1 + 0.2.
        (pairs,) = np.nonzero((rounded[1:] == rounded[:-1]).numpy() & differ)
        if len(pairs) <= (0 if is_coarse else len(values) / 100):
            return None
        return float(values[pairs[0]]), float(values[pairs[0] + 1])

    def take(self, kept: np.ndarray) -> "Piece":
        if not is_sparse(self.values):
            return Piece(self.column, self.values[kept])
        rows = torch.from_numpy(np.flatnonzero(kept))
        return Piece(self.column, self.values.to_sparse_coo().index_select(0, rows).coalesce())
