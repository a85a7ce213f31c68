"""Where a step's data comes from: all of it, a subsampled plate, or a ``DataLoader``.

Every source can also be swept. Its *parts* are calls of the model whose log joints, weighted, add
up to the log joint of all the data. The start, the diagnostics and the draws all work on parts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.model.kinds import Kind
from pyro_devguide.model.structure import Structure
from pyro_devguide.model.survey import Survey
from pyro_devguide.parallel import ALONE, Sharding, Team, rows_taken
from pyro_devguide.placement.promotion import InFloat64, has_float64, promotion_of
from pyro_devguide.rng import Streams
from pyro_devguide.svi import BlockSVI


class Part(NamedTuple):
    """Some of the rows, and the weight of their log joint in that of all the data."""

    weight: float
    tensors: tuple[Tensor, ...]


class Data:
    """A model and arguments that are the same at every step."""

    fixed_call = True
    """Whether every step passes the model the same arguments."""
    doubt: str | None = None
    """Why the batches may not stand for the whole data."""
    sharding: Sharding | None = None
    """Set if other processes take some of each step's rows."""

    def __init__(self, model: Program, call: Call, survey: Survey) -> None:
        self.model, self.call, self.survey = model, call, survey
        self.user_model = model
        self.row_plates = frozenset(survey.subsampled())
        self.plates: dict[str, CondIndepStackFrame] = {}
        """The plates whose rows are chosen here."""

    @cached_property
    def structure(self) -> Structure:
        """That of the user's model, over all the rows of `call`."""
        from pyro_devguide.model.structure_tracing import (
            structure_of,
        )  # It needs torch's internals.

        return structure_of(self.user_model, self.call, self.survey.init)

    @property
    def team(self) -> Team:
        return self.sharding.team if self.sharding else ALONE

    @property
    def promotion(self) -> InFloat64 | None:
        """The handler under which the model runs in float64, if it has been promoted to that."""
        return promotion_of(self.user_model)

    @property
    def is_narrow(self) -> bool:
        """Whether some site is computed in float32."""
        dtypes = {site.place.dtype for site in self.survey.sites.values()}
        return torch.float32 in dtypes and not self.promotion

    @property
    def can_be_promoted(self) -> bool:
        return self.is_narrow and all(map(has_float64, self.survey.devices))

    def promoted(self, guide: Program) -> Program:
        """A guide that runs in float64 if the model has been promoted."""
        return InFloat64()(guide) if self.promotion else guide

    def demoted(self, value: Tensor) -> Tensor:
        """A result of the model, in the dtype that it would have had with no promotion."""
        promotion = self.promotion
        return value.to(promotion.dtype) if promotion and value.is_floating_point() else value

    @property
    def recordable(self) -> bool:
        """Whether a recording of the model stays true, as it cannot if Python picks the rows."""
        return self.sweepable and not self.survey.has_moving_state

    @property
    def noisy(self) -> bool:
        """Whether a step sees only some of the data."""
        return bool(self.row_plates)

    @property
    def sweepable(self) -> bool:
        """Whether the parts cover the data. They cannot if the model picks its own rows."""
        return not self.noisy

    @property
    def part_count(self) -> int:
        return 1

    def local_sites(self) -> list[str]:
        """The guide's sites that have a value for every row."""
        sites = self.survey.sites
        return [
            name
            for name in self.survey.names("continuous", "discrete")
            if sites[name].is_inside(self.row_plates)
        ]

    def reported(self, *kinds: Kind) -> list[str]:
        """The sites of some kinds, less those in a batch whose place among the rows is unknown."""
        sites = self.survey.sites
        unplaced = self.row_plates - self.plates.keys() if self.noisy else ()
        return [name for name in self.survey.names(*kinds) if not sites[name].is_inside(unplaced)]

    def unbatched(self) -> Data:
        """The user's own model and arguments."""
        return self

    def parts(self) -> Iterator[Part]:
        yield Part(1.0, ())

    def next_part(self) -> tuple[Tensor, ...]:
        """The tensors for the next step, made on the device."""
        return ()

    @contextmanager
    def bind(self, tensors: Sequence[Tensor]) -> Iterator[Call]:
        """Give the arguments with which to call the model and guide on one part."""
        yield self.call

    def positions(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """For each plate whose rows are known, those that a part holds."""
        return {}

    def adapt_guide(self, guide: Program) -> Program:
        """Make a guide that was written for the user's model match ``self.model``."""
        return guide

    def take(self, svi: BlockSVI, step: int, count: int) -> Tensor:
        """Take ``count`` steps from step number ``step``, and return their losses."""
        return svi.steps(count, *self.call)


class Subsampled(Data):
    """A model whose plates have a ``subsample_size``, with the indices chosen here.

    A minibatch is the next window on one shuffle of the rows. That costs time in proportion to the
    batch, and the errors of the batches cancel over each pass, which independent draws' would not.
    """

    def __init__(self, model: Program, call: Call, survey: Survey, streams: Streams) -> None:
        super().__init__(model, call, survey)
        self.plates = survey.subsampled()
        self.sizes = [(plate.full_size or 0, plate.size) for plate in self.plates.values()]
        with streams("shuffle"):
            self.orders = [
                torch.randperm(n, device="cpu").to(survey.devices[-1]) for n, _ in self.sizes
            ]
        self.cursor = self.orders[0].new_zeros(1)

    def take(self, svi: BlockSVI, step: int, count: int) -> Tensor:
        self.cursor.fill_(step * self.sizes[0][1])
        return super().take(svi, step, count)

    @property
    def sweepable(self) -> bool:
        return True

    @property
    def part_count(self) -> int:
        return math.prod(-(-rows // size) + bool(rows % size) for rows, size in self.sizes)

    def parts(self) -> Iterator[Part]:
        windows = map(self._windows, self.orders, self.sizes)
        for crossed in itertools.product(*windows):
            tensors = tuple(tensor for part in crossed for tensor in part.tensors)
            yield Part(math.prod(part.weight for part in crossed), tensors)

    def next_part(self) -> tuple[Tensor, ...]:
        tensors: list[Tensor] = []
        for order, (rows, size) in zip(self.orders, self.sizes, strict=True):
            if tensors:  # Plates that advanced together would meet in only some pairs of rows.
                start = torch.randint(rows, (1,), device=order.device)
            else:
                start = self.cursor.clone()
                self.cursor.add_(size)
            indices = _cyclic(order, start + torch.arange(size, device=order.device))
            tensors += indices, torch.ones(size, dtype=torch.bool, device=order.device)
        return tuple(tensors)

    @contextmanager
    def bind(self, tensors: Sequence[Tensor]) -> Iterator[Call]:
        masks = dict(zip(self.plates, tensors[1::2], strict=True))
        with _FixRows(self.positions(tensors), masks):
            yield self.call

    def positions(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.plates, tensors[::2], strict=True))

    @staticmethod
    def _windows(order: Tensor, sizes: tuple[int, int]) -> Iterator[Part]:
        rows, size = sizes
        for start in range(0, rows, size):
            places = torch.arange(start, start + size, device=order.device)
            indices, fresh = _cyclic(order, places), places < rows
            yield Part(size / rows, (indices, fresh))
        if rows % size:
            # The last window wrapped round, with its repeats masked. What lies outside the plate
            # has now been counted more than once, and a window with no rows takes the excess back.
            yield Part(1 - -(-rows // size) * size / rows, (indices, torch.zeros_like(fresh)))


def _cyclic(order: Tensor, places: Tensor) -> Tensor:
    return order[places % places.new_full((), len(order))]


class _FixRows(Messenger):
    """Gives plates their indices, and masks out some of their rows."""

    def __init__(self, indices: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.indices, self.masks = indices, masks

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            if msg["name"] in self.indices:
                msg["value"], msg["done"] = self.indices[msg["name"]], True
            return
        for frame in msg["cond_indep_stack"]:
            if frame.name in self.masks and msg["mask"] is not False:
                mask = self.masks[frame.name][rows_taken(msg, frame.name)]
                mask = mask.view(-1, *[1] * (-frame.dim - 1))
                msg["mask"] = mask if msg["mask"] is None else mask & msg["mask"]


def data_of(model: Program, call: Call, streams: Streams) -> Data:
    """The source for a model that is called with the same arguments at every step."""
    survey = Survey.of(model, *call)
    plates = survey.subsampled().keys()
    if plates and not plates & survey.given_indices:
        return Subsampled(model, call, survey, streams)
    return Data(model, call, survey)
