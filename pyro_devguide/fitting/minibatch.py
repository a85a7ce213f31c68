"""Minibatches for a model that is written for all its rows at once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_devguide.fitting.data import Call, Data, Part, Subsampled, data_of
from pyro_devguide.fitting.seeding import Streams
from pyro_devguide.fitting.survey import Program, Survey
from pyro_devguide.svi import BlockSVI

Key = int | str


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
        self.slicing = (keys, _row_plate(trial, plate, size), rows, size)
        sliced = self.adapt_guide(model)
        super().__init__(sliced, call, Survey.of(sliced, *call), streams)
        self.user_model, self.streams = model, streams

    def whole(self) -> Data:
        return data_of(self.user_model, self.call, self.streams)

    def adapt_guide(self, guide: Program) -> Program:
        return functools.partial(_run_sliced, self.slicing, guide)


def _run_sliced(slicing: Any, program: Program, /, *args: Any, **kwargs: Any) -> Any:
    keys, plate, rows, size = slicing
    indices = pyro.plate(plate, rows, subsample_size=size).indices
    some_args, some_kwargs = _select((args, kwargs), keys, indices)
    with _Widen(plate, rows, indices):
        return program(*some_args, **some_kwargs)


@dataclass(frozen=True)
class _Feed:
    """A loader's batches by step number. Frozen, so that a captured step does not watch it."""

    loader: DataLoader
    streams: Streams
    pending: dict[int, Iterator[Any]] = field(default_factory=dict)

    def batch(self, step: int) -> Any:
        epoch, position = divmod(step, len(self.loader))
        batches = self.pending.pop(step, None)
        if batches is None or position == 0:
            self.pending.clear()
            batches = itertools.islice(self.epoch(epoch), position, None)
        self.pending[step + 1] = batches
        return next(batches)

    def epoch(self, number: int) -> Iterator[Any]:
        """An epoch's batches, in an order that a resumed fit can repeat."""
        with self.streams("epoch", number):
            batches = iter(self.loader)
            first = next(batches)  # The sampler draws its order only now.
        return itertools.chain([first], batches)


class Loaded(Data):
    """Batches from a ``DataLoader``: a tuple gives the first arguments, a dict gives keywords."""

    fixed_call = False

    def __init__(self, model: Program, call: Call, plate: str | None, streams: Streams) -> None:
        (loader, *self.args), self.kwargs = call
        try:
            self.rows, self.batches = len(loader.dataset), len(loader)
        except TypeError:
            raise ValueError("fit needs a DataLoader whose dataset has a length.") from None
        if not self.batches:
            raise ValueError("The DataLoader gives no batches.")
        self.feed = _Feed(loader, streams)
        self.example = next(self.feed.epoch(0))
        first = self._call(self.example)
        survey = Survey.of(model, *first)

        self.plate = None
        scaled = any(survey.sites[name].scaled for name in survey.names("observed", "factor"))
        if plate is not None or not scaled:
            self.plate = _row_plate(survey, plate, len(_leaves(self.example)[0]))
            survey = Survey.of(self.adapt_guide(model), *first)
        super().__init__(self.adapt_guide(model), first, survey)
        self.user_model = model
        self.row_plates = self.row_plates or frozenset(survey.plates("observed"))

    @property
    def noisy(self) -> bool:
        return self.batches > 1

    @property
    def sweepable(self) -> bool:
        return True

    @property
    def part_count(self) -> int:
        return self.batches

    def parts(self) -> Iterator[Part]:
        loader = self.feed.loader
        size = loader.batch_size
        rows = self.batches * size if size and loader.drop_last else len(loader.sampler)  # type: ignore[arg-type]
        for batch in self.feed.epoch(0):
            tensors = _leaves(batch)
            yield Part(len(tensors[0]) / rows if size else 1 / self.batches, tensors)

    @contextmanager
    def bind(self, tensors: Sequence[Tensor]) -> Iterator[Call]:
        yield self._call(_with_leaves(self.example, iter(tensors))) if tensors else self.call

    def adapt_guide(self, guide: Program) -> Program:
        return guide if self.plate is None else _Widen(self.plate, self.rows)(guide)

    def take(self, svi: BlockSVI, step: int, count: int) -> Tensor:
        calls = (self._call(self.feed.batch(each)) for each in range(step, step + count))
        losses = [svi.steps(1, *call) for call in calls]
        return torch.cat([loss.to(losses[0]) for loss in losses])

    def _call(self, batch: Any) -> Call:
        if isinstance(batch, Mapping):
            return self.args, {**batch, **self.kwargs}
        return (*(batch if isinstance(batch, (tuple, list)) else [batch]), *self.args), self.kwargs


class _Widen(Messenger):
    """Makes a plate over a batch stand for ``rows`` rows, of which the batch holds ``indices``."""

    def __init__(self, plate: str, rows: int, indices: Tensor | None = None) -> None:
        super().__init__()
        self.plate, self.rows, self.indices = plate, rows, indices

    def _process_message(self, msg: Any) -> None:
        if site_is_subsample(msg):  # Hide it behind the plate that drew the indices.
            msg["stop"] = self.indices is not None and msg["name"] == self.plate
            return
        frames = list(msg["cond_indep_stack"])
        for position, frame in enumerate(frames):
            if frame.name == self.plate:
                msg["scale"] = msg["scale"] * self.rows / (frame.full_size or frame.size)
                frames[position] = frame._replace(full_size=self.rows)
        msg["cond_indep_stack"] = tuple(frames)

    def _postprocess_message(self, msg: Any) -> None:
        """Select the batch's rows of a parameter, as a subsampled plate does."""
        event_dim = msg["kwargs"].get("event_dim")
        if msg["type"] not in ("param", "subsample") or event_dim is None or self.indices is None:
            return
        for frame in msg["cond_indep_stack"]:
            value, axis = msg["value"], (frame.dim or 0) - event_dim
            if frame.name == self.plate and value.dim() >= -axis and value.shape[axis] == self.rows:
                msg["value"] = value.index_select(axis, self.indices.to(value.device))


def _row_plate(survey: Survey, name: str | None, size: int) -> str:
    """Check or find the plate that runs over the rows, from a run on ``size`` of them."""
    plates = survey.plates()
    if name is None:
        found = [p.name for p in survey.plates("observed", "factor").values() if p.size == size]
        if len(found) != 1:
            raise ValueError(
                "To scale a minibatch, fit must know which plate runs over the rows. Put the "
                "observations in pyro.plate('rows', len(y)) and pass plate='rows'. The model's "
                f"plates are {sorted(plates)}."
            )
        name = found[0]
    if name not in plates:
        raise ValueError(f"The model has no plate {name!r}; its plates are {sorted(plates)}.")
    if (plates[name].size, plates[name].full_size) != (size, size):
        raise ValueError(
            f"Given a batch of {size} rows, plate {name!r} has size {plates[name].full_size}. Take "
            f"its size from the data, as in pyro.plate({name!r}, len(y)), with no subsample_size."
        )
    return name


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

    args, kwargs = call
    return [rows(*item) for item in enumerate(args)], {k: rows(k, v) for k, v in kwargs.items()}


def _leaves(batch: Any) -> tuple[Tensor, ...]:
    if isinstance(batch, Tensor):
        return (batch,)
    items = batch.values() if isinstance(batch, Mapping) else batch
    is_container = isinstance(batch, (Mapping, tuple, list))
    return tuple(leaf for item in items for leaf in _leaves(item)) if is_container else ()


def _with_leaves(batch: Any, leaves: Iterator[Tensor]) -> Any:
    if isinstance(batch, Mapping):
        return {key: _with_leaves(item, leaves) for key, item in batch.items()}
    if isinstance(batch, (tuple, list)):
        return [_with_leaves(item, leaves) for item in batch]
    return next(leaves) if isinstance(batch, Tensor) else batch
