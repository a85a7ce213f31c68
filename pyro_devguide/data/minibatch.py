"""Minibatches for a model that is written for all its rows at once."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_devguide.calls import Call, Key, Program, map_arguments
from pyro_devguide.data.independence import coupling
from pyro_devguide.data.loader import Loaded
from pyro_devguide.data.scaling import Widen, row_plate
from pyro_devguide.data.sources import Data, Subsampled, data_of
from pyro_devguide.model.survey import Survey
from pyro_devguide.rng import Streams


def source(
    model: Program,
    call: Call,
    batch_size: int | None,
    plate: str | None,
    row_args: Collection[Key] | None,
    streams: Streams,
) -> Data:
    """Choose the source of data for ``fit``'s arguments."""
    if call[0] and isinstance(call[0][0], DataLoader):
        if batch_size is not None:
            raise ValueError("batch_size does not apply to a DataLoader, which has its own.")
        return Loaded(model, call, plate, streams)
    if batch_size is not None:
        keys, rows = _row_arguments(call, row_args)
        if batch_size < rows:
            return Sliced(model, call, keys, rows, batch_size, plate, streams)
    return data_of(model, call, streams)


class Sliced(Subsampled):
    """Passes the model some rows of its arguments, and shows its plate as a subsampled one."""

    def __init__(
        self,
        model: Program,
        call: Call,
        keys: Collection[Key],
        rows: int,
        size: int,
        plate: str | None,
        streams: Streams,
    ) -> None:
        trial = Survey.of(model, *_select(call, keys, torch.arange(size)))
        self.slicing = (keys, row_plate(trial, plate, size), rows, size)
        sliced = self.adapt_guide(model)
        super().__init__(sliced, call, Survey.of(sliced, *call), streams)
        self.user_model, self.streams = model, streams
        if not self.survey.has_moving_state:
            batch = functools.partial(_select, call, keys)
            self.doubt = coupling(model, batch, self.orders[0][: size + 1], self.slicing[1])

    def unbatched(self) -> Data:
        return data_of(self.user_model, self.call, self.streams)

    def adapt_guide(self, guide: Program) -> Program:
        return functools.partial(_run_sliced, self.slicing, guide)


def _run_sliced(slicing: Any, program: Program, /, *args: Any, **kwargs: Any) -> Any:
    keys, plate, rows, size = slicing
    indices = pyro.plate(plate, rows, subsample_size=size).indices
    some_args, some_kwargs = _select((args, kwargs), keys, indices)
    with Widen(plate, rows, indices):
        return program(*some_args, **some_kwargs)


def _row_arguments(call: Call, chosen: Collection[Key] | None) -> tuple[frozenset[Key], int]:
    """The arguments that hold one entry a row, and the number of rows."""
    arguments: dict[Key, Any] = {**dict(enumerate(call[0])), **call[1]}  # type: ignore[dict-item]
    lengths = {k: v.shape[0] for k, v in arguments.items() if isinstance(v, Tensor) and v.dim()}
    if chosen is None:
        chosen = [key for key, length in lengths.items() if length == max(lengths.values())]
    found = {key: lengths.get(key) for key in chosen}
    if None in found.values() or len(set(found.values())) != 1:
        raise ValueError(
            "batch_size needs tensor arguments with one entry a row, all of one length, but their "
            f"lengths are {found}. Pass the data as arguments, and name them in row_args."
        )
    return frozenset(found), lengths[next(iter(found))]


def _select(call: Call, keys: Collection[Key], indices: Tensor) -> Call:
    def rows(key: Key, value: Any) -> Any:
        if key not in keys:
            return value
        if value.layout not in (torch.strided, torch.sparse_coo):
            value = value.to_sparse_coo()
        return value.index_select(0, indices.to(value.device))

    return map_arguments(rows, call)
