"""The saved form of a fit: CPU tensors and plain Python under a format name and a version."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from pyro_devguide import files

FORMAT = "pyro_devguide.fit"
VERSION = 3
"""Version 2 added non-centred coordinates and chains. Version 3 adds the model's fingerprint, its
promotion to float64, its labels, and the chains' modes and dropped divergences."""
_PARTS = {"seed", "step", "round_start", "losses", "good_losses"}
_PARTS |= {"schedule", "trainer", "optimiser", "monitor"}


def pack(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **copied(parts)}


def unpack(source: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """Check a state, or the file that holds one, and return a copy that training may change."""
    state, what = source, "The state"
    if isinstance(source, (str, os.PathLike)):
        what = f"The file {os.fspath(source)!r}"
        with open(source, "rb") as file:
            try:
                state = torch.load(file, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
                raise ValueError(f"{what} is damaged, or is not a saved fit.") from error
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError(f"{what} is not a saved fit.")
    if state.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{what} has version {state.get('version')}, and this release reads up to {VERSION}. "
            "Upgrade pyro_devguide."
        )
    if missing := _PARTS - state.keys():
        raise ValueError(f"{what} is damaged: it lacks {sorted(missing)}.")
    return copied(state)


def save(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a file whole or not at all."""
    with files.replacing(path) as file:
        torch.save(state, file)


def copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(copied, value))
    return value
