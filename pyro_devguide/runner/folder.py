"""The run folder: one run at a time, and each file either whole or absent."""

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from pyro_devguide import files
from pyro_devguide.runner.messages import RunError

FORMAT = 1

RESOLVED = "resolved.yaml"
CHECKPOINT = "checkpoint.pt"
SUMMARY = "summary.csv"
POSTERIOR = "posterior.nc"
LOSSES = "losses.csv"
PARAMETERS = "parameters.pt"
LOO = "loo.csv"
PREDICTIONS = "predictions.csv"
REPORT = "report.html"
# Written last and removed first, so that it marks a finished run.
DIAGNOSTICS = "diagnostics.json"
RESULTS = (DIAGNOSTICS, REPORT, SUMMARY, POSTERIOR, LOSSES, PARAMETERS, LOO)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder and hold it. The system frees the lock however the process ends."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        for draft in folder.glob(".*.partial"):  # Left by a run that was killed.
            draft.unlink()
    except filelock.Timeout:
        raise RunError(
            f"another run is using {folder}. Wait for it to end, or choose another output."
        ) from None
    except OSError as error:
        raise RunError(f"cannot write to the output folder {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def write(path: Path, content: str | memoryview, outdating: tuple[str, ...] = ()) -> None:
    """Replace a file in one step, and delete the files beside it that this makes out of date.

    If the content cannot be written, everything stays as it was.
    """
    if isinstance(content, str):  # A path that the locale cannot decode holds lone surrogates.
        content = memoryview(content.encode(errors="backslashreplace"))
    try:
        with files.replacing(path, before=map(path.with_name, outdating)) as file:
            file.write(content)
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror}. What was saved before is intact. "
            "Make room on the disk, then continue with --resume."
        ) from error


def in_memory(save: Callable[[io.BytesIO], object]) -> memoryview:
    """Let a library save to memory, since torch and HDF5 meet a full disk with obscure errors."""
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getbuffer()


def existing(folder: Path) -> list[str]:
    """Those of a run's files that are there."""
    return [name for name in (CHECKPOINT, *RESULTS) if (folder / name).exists()]


def save_checkpoint(
    folder: Path, checkpoint: dict[str, Any], outdating: tuple[str, ...] = ()
) -> None:
    """Store tensors and plain data."""
    content = in_memory(lambda file: torch.save({"format": FORMAT, **checkpoint}, file))
    write(folder / CHECKPOINT, content, outdating)


def load_checkpoint(folder: Path) -> dict[str, Any]:
    """Read what ``save_checkpoint`` stored, without running any code from it."""
    path = folder / CHECKPOINT
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify the checksums.
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["format"])
        if version <= FORMAT and not {"identity", "fit", "step", "seconds"} <= checkpoint.keys():
            raise KeyError
    except Exception as error:
        raise RunError(
            f"{path} is damaged, or is not a checkpoint of pyro-devguide. Nothing was changed. "
            "Restore a copy of it, or start again with --overwrite."
        ) from error
    if version > FORMAT:
        raise RunError(
            f"{path} has format {version}, and this version of pyro-devguide reads up to "
            f"{FORMAT}. Upgrade to resume it."
        )
    return checkpoint


def diagnostics(folder: Path) -> dict[str, Any] | None:
    """The diagnostics of a finished run, or None if it has not finished."""
    try:
        return json.loads((folder / DIAGNOSTICS).read_bytes())
    except (OSError, ValueError):
        return None
