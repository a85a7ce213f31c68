"""NumPy's files, and the matrices that ``scipy.sparse.save_npz`` writes."""

import math
import zipfile
from collections.abc import Callable
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from pyro_devguide.runner.data.columns import Column, Wanted
from pyro_devguide.runner.data.limits import VALUE_BYTES, Limits
from pyro_devguide.runner.data.values import from_values
from pyro_devguide.runner.messages import RunError

_LAYOUTS = [["csr"], ["csc"], ["coo"], ["bsr"], ["dia"]]
_INDEX_KEYS = {"indices", "indptr", "row", "col", "coords", "offsets"}
_SPARSE_KEYS = {"format", "shape", "data", "_is_array", *_INDEX_KEYS}


def read_arrays(file: IO[bytes], stem: str, request: Wanted, limits: Limits) -> list[Column]:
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

        def matrix(_: str) -> torch.Tensor:
            for name in _SPARSE_KEYS & members.keys():
                array(name)  # Against the limits.
            return _sparse_tensor(file)

        # Ordinary arrays may be called format, shape and data too.
        has_keys = {"format", "shape", "data"} <= members.keys() and _INDEX_KEYS & members.keys()
        if not (has_keys and array("format").ravel().astype(str).tolist() in _LAYOUTS):
            return [column(name, array) for name in members]
        others = (column(name, array) for name in members if name not in _SPARSE_KEYS)
        return [column(stem, matrix), *others]


def _sparse_tensor(file: IO[bytes]) -> torch.Tensor:
    """A coalesced COO tensor in float64. Memory follows the entries, never the shape."""
    from scipy import sparse

    file.seek(0)
    matrix = sparse.load_npz(file)
    getattr(matrix, "check_format", bool)()  # Or a damaged index would be followed.
    entries = matrix.tocoo()
    values = entries.data.astype(np.float64, casting="same_kind")
    places = torch.from_numpy(np.array(entries.coords, np.int64))
    return torch.sparse_coo_tensor(places, values, matrix.shape, check_invariants=True).coalesce()
