"""The matrices that ``scipy.sparse.save_npz`` writes, read with NumPy alone."""

from collections.abc import Mapping

import numpy as np
import torch

from pyro_devguide.runner.messages import RunError, quoted

SPARSE_KEYS = frozenset(
    ["format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets", "_is_array"]
)


def sparse_tensor(arrays: Mapping[str, np.ndarray], source: str) -> torch.Tensor:
    """A coalesced COO tensor in float64. Memory follows the entries, never the shape."""
    layout = str(arrays["format"].astype(str))
    shape = tuple(arrays["shape"].tolist())
    if layout not in ("csr", "csc", "coo") or len(shape) != 2:
        raise RunError(
            f"{source} holds a {quoted(layout)} array of shape {shape}. "
            "Save a matrix in CSR, CSC or COO format, as with save_npz(file, matrix.tocsr())."
        )
    values = torch.from_numpy(arrays["data"].astype(np.float64, casting="same_kind"))
    if layout == "coo":
        indices = arrays["coords"] if "coords" in arrays else (arrays["row"], arrays["col"])
    else:
        counts = np.diff(arrays["indptr"])
        if len(counts) != shape[layout == "csc"] or counts.sum() != len(values):
            raise RunError(f"{source} is damaged: its indptr does not match its shape and data.")
        major = np.repeat(np.arange(len(counts)), counts)
        indices = (major, arrays["indices"]) if layout == "csr" else (arrays["indices"], major)
    positions = torch.from_numpy(np.array(indices).astype(np.int64, casting="same_kind"))
    return torch.sparse_coo_tensor(positions, values, shape, check_invariants=True).coalesce()
