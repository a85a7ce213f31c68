"""NumPy's files, and the matrices that ``scipy.sparse.save_npz`` writes, read with NumPy alone."""

import math
import zipfile
from collections.abc import Callable, Collection
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from pyro_devguide.runner.data.columns import Column, Request
from pyro_devguide.runner.data.limits import VALUE_BYTES, Limits
from pyro_devguide.runner.data.values import from_values
from pyro_devguide.runner.messages import RunError, quoted

_LAYOUTS = ("csr", "csc", "coo", "bsr", "dia")
_INDEX_KEYS = {"indices", "indptr", "row", "col", "coords", "offsets"}
_SPARSE_KEYS = {"format", "shape", "data", "_is_array", *_INDEX_KEYS}


def read_arrays(file: IO[bytes], stem: str, request: Request, limits: Limits) -> list[Column]:
    """Arrays by name. A lone array or a sparse matrix has none, and takes the file's ``stem``."""
    source, unpacked = str(limits.path), 0

    def load(stream: IO[bytes], stored: int) -> np.ndarray:
        nonlocal unpacked
        is_old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise RunError(
                f"{source} holds pickled Python objects, which could run code and are not loaded. "
                "Save arrays of numbers or of text (dtype=str), and sparse matrices with save_npz."
            )
        if math.prod(shape) * dtype.itemsize > stored:
            raise RunError(f"{source} is cut short: it is too small for an array of shape {shape}.")
        unpacked += math.prod(shape) * max(dtype.itemsize, VALUE_BYTES)
        limits.check(size=unpacked)
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)

    def column(name: str, read: Callable[[str], np.ndarray | torch.Tensor]) -> Column:
        if not request.wants(name):
            return Column.unread(name, source)
        values = read(name)
        limits.check(rows=len(values) if values.ndim else 0)
        return from_values(name, values, source)

    start, length = file.read(6), file.seek(0, 2)
    file.seek(0)
    if start == npy.MAGIC_PREFIX:
        return [column(stem, lambda _: load(file, length))]
    if not start.startswith(b"PK"):
        raise RunError(f"{source} is not a NumPy file. Write it with numpy.save or numpy.savez.")
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        limits.check(columns=len(members))

        def array(name: str) -> np.ndarray:
            with archive.open(members[name]) as stream:
                return load(stream, members[name].file_size)

        layout = _sparse_layout(members, array)
        if layout is None:
            return [column(name, array) for name in members]
        matrix = column(stem, lambda _: _sparse_tensor(layout, members, array, source))
        return [matrix, *(column(name, array) for name in members if name not in _SPARSE_KEYS)]


def _sparse_layout(names: Collection[str], array: Callable[[str], np.ndarray]) -> str | None:
    """SciPy's name for the layout. Ordinary arrays may be called format, shape and data too."""
    if not {"format", "shape", "data"} <= set(names) or _INDEX_KEYS.isdisjoint(names):
        return None
    layout = array("format")
    name = layout.item() if layout.size == 1 else None
    name = name.decode("latin-1") if isinstance(name, bytes) else name
    return name if name in _LAYOUTS else None


def _sparse_tensor(
    layout: str, names: Collection[str], array: Callable[[str], np.ndarray], source: str
) -> torch.Tensor:
    """A coalesced COO tensor in float64. Memory follows the entries, never the shape."""
    shape = tuple(array("shape").tolist())
    if layout not in ("csr", "csc", "coo") or len(shape) != 2:
        raise RunError(
            f"{source} holds a {quoted(layout)} array of shape {shape}. "
            "Save a matrix in CSR, CSC or COO format, as with save_npz(file, matrix.tocsr())."
        )
    values = torch.from_numpy(array("data").astype(np.float64, casting="same_kind"))
    if layout == "coo":
        indices = array("coords") if "coords" in names else (array("row"), array("col"))
    else:
        counts = np.diff(array("indptr"))
        if len(counts) != shape[layout == "csc"] or counts.sum() != len(values):
            raise RunError(f"{source} is damaged: its indptr does not match its shape and data.")
        major, minor = np.repeat(np.arange(len(counts)), counts), array("indices")
        indices = (major, minor) if layout == "csr" else (minor, major)
    positions = torch.from_numpy(np.array(indices).astype(np.int64, casting="same_kind"))
    return torch.sparse_coo_tensor(positions, values, shape, check_invariants=True).coalesce()
