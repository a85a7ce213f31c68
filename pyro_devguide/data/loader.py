"""Batches from a ``DataLoader``, in an order that a resumed fit can repeat."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from pyro_devguide.calls import Call, Program
from pyro_devguide.data.scaling import Widen, row_plate
from pyro_devguide.data.sources import Data, Part
from pyro_devguide.model.survey import Survey
from pyro_devguide.rng import Streams
from pyro_devguide.svi import BlockSVI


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
        with streams("epoch", 0):
            self.rows = _rows_covered(loader) or self.rows
        self.example = next(self.feed.epoch(0))
        first = self._call(self.example)
        survey = Survey.of(model, *first)

        self.plate = None
        scaled = any(survey.sites[name].scaled for name in survey.names("observed", "factor"))
        if plate is not None or not scaled:
            self.plate = row_plate(survey, plate, len(_leaves(self.example)[0]))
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
        return guide if self.plate is None else Widen(self.plate, self.rows)(guide)

    def take(self, svi: BlockSVI, step: int, count: int) -> Tensor:
        calls = (self._call(self.feed.batch(each)) for each in range(step, step + count))
        losses = [svi.steps(1, *call) for call in calls]
        return torch.cat([loss.to(losses[0]) for loss in losses])

    def _call(self, batch: Any) -> Call:
        if isinstance(batch, Mapping):
            return self.args, {**batch, **self.kwargs}
        return (*(batch if isinstance(batch, (tuple, list)) else [batch]), *self.args), self.kwargs


def _rows_covered(loader: DataLoader) -> int | None:
    """How many rows the sampler ever gives. None if it may give any of the data set's."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    if isinstance(loader.dataset, IterableDataset) or isinstance(sampler, DistributedSampler):
        return None
    if isinstance(sampler, RandomSampler):
        return len(sampler.data_source)
    if isinstance(sampler, WeightedRandomSampler):
        return int(sampler.weights.count_nonzero())
    if isinstance(sampler, SequentialSampler):
        return len(sampler)
    return len({index for item in sampler for index in np.ravel(item).tolist()})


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
