"""SHA-256 hashes of what a run read."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch


def file_hashes(paths: Iterable[Path]) -> dict[str, str]:
    """The hash of each file, by path. What is not a regular file is left out."""
    hashes = {}
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            hashes[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def data_hash(arguments: Mapping[str, Any]) -> str:
    """A hash of the values that the model receives, however a file spells them."""
    return hashlib.sha256(_fingerprint(sorted(arguments.items()))).hexdigest()


def _fingerprint(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            value = value.to_sparse_coo().coalesce()
            return _fingerprint([tuple(value.shape), value.indices(), value.values()])
        content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
        return f"{value.dtype}{tuple(value.shape)}".encode() + hashlib.sha256(content).digest()
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else value
        return b"[" + b",".join(map(_fingerprint, parts)) + b"]"
    # The repr of any other object may hold its address.
    return repr(value if isinstance(value, int | float | str) else type(value).__name__).encode()
