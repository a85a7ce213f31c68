"""Converts between torch's sparse layouts and the plain tensors that our operators take."""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.ops.blocks import owners
from pyro_devguide.ops.rows import Matrix, SparseRows

LAYOUTS = {
    torch.strided: "dense",
    torch.sparse_coo: "coo",
    torch.sparse_csr: "csr",
    torch.sparse_csc: "csc",
}


class Side(NamedTuple):
    """A matrix as operator arguments. Its layout says which index, if any, is compressed."""

    values: Tensor
    rows: Tensor | None
    columns: Tensor | None
    layout: str

    @classmethod
    def of(cls, matrix: Tensor) -> "Side":
        """Take a matrix apart by its accessors alone, which is all that a capture can record."""
        layout = LAYOUTS[matrix.layout]
        if layout == "coo":
            rows, columns = matrix._indices().unbind()
            return cls(matrix._values(), rows, columns, layout)
        if layout == "csr":
            return cls(matrix.values(), matrix.crow_indices(), matrix.col_indices(), layout)
        if layout == "csc":
            return cls(matrix.values(), matrix.row_indices(), matrix.ccol_indices(), layout)
        return cls(matrix, None, None, layout)

    def canonical(self, height: int, width: int) -> Matrix:
        """The matrix in the form that kernels take, with half precision widened to float32."""
        values = self.values.detach().to(torch.promote_types(self.values.dtype, torch.float32))
        if self.rows is None or self.columns is None:
            return values
        rows = owners(self.rows, len(values)) if self.layout == "csr" else self.rows
        columns = owners(self.columns, len(values)) if self.layout == "csc" else self.columns
        # Torch does not check a sparse tensor's indices unless asked to, and native kernels crash.
        for name, index, size in ("row", rows, height), ("column", columns, width):
            if len(index) and not 0 <= int(index.min()) <= int(index.max()) < size:
                raise ValueError(
                    f"cdist got a sparse {height} x {width} matrix with a {name} index out of "
                    "range. Build it with check_invariants=True to find the fault."
                )
        return SparseRows.from_entries(rows.long(), columns.long(), values, (height, width))


@functools.cache
def spend_sparse_warnings() -> None:
    """Set off, unseen, what torch says of a process's first sparse tensor, which may be ours.

    CSR is in beta, and torch 2.11 asks for ``check_invariants`` even where it is given.
    """
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        offsets = torch.arange(2, device="cpu")
        torch.sparse_csr_tensor(offsets, offsets[:1], one, device="cpu", check_invariants=False)


def as_gradient_of(matrix: Tensor, x: SparseRows) -> Tensor:
    """``x`` as a CSR tensor if ``matrix`` is one, or else COO: autograd cannot accumulate CSC."""
    spend_sparse_warnings()
    values = x.values.to(matrix.dtype)
    if matrix.layout == torch.sparse_csr:
        index = matrix.col_indices().dtype if x.nnz < 2**31 else torch.int64
        offsets, columns = x.offsets.to(index), x.columns.to(index)
        return torch.sparse_csr_tensor(offsets, columns, values, x.shape, check_invariants=False)
    indices = torch.stack([x.rows, x.columns])
    return torch.sparse_coo_tensor(
        indices, values, x.shape, is_coalesced=True, check_invariants=False
    )
