"""Map one run of a program over many draws, and over the parts of the data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.capture.record import frames
from pyro_devguide.data.sources import Data, Part
from pyro_devguide.errors import FitWarning
from pyro_devguide.model.handlers import Hold, Values
from pyro_devguide.model.survey import TracedSite
from pyro_devguide.model.vectorized import Vectorized, chunks
from pyro_devguide.placement import placed_pair


class Sweep:
    """Maps ``run(call, rows)`` over draws and parts; ``rows`` holds the part's plate indices.

    A draw's global sites must have the same values in every part, so ``guide`` draws those first.
    """

    def __init__(self, data: Data, guide: Program, run: Callable[[Call, Values], Values]) -> None:
        self.data, self.guide, self.run = data, guide, run
        self._held: list[str] = []
        self._names: list[str] = []
        record = data.recordable
        self._globals = Vectorized(self._draw_globals, independent=True, recordable=record)
        self._parts = Vectorized(self._run_part, independent=True, recordable=record)

    @property
    def recorded(self) -> bool:
        return self._parts.recordable

    def __call__(
        self, count: int, given: Values | None = None
    ) -> Iterator[tuple[Part, Values, Tensor]]:
        """Yield each part, its ``count`` results, and which of them passed validation.

        ``given`` replaces the guide's draws.
        """
        held: Any = ()
        for index, part in enumerate(self.data.parts()):
            if given is not None:
                self._held, held = list(given), self._cut(given, part)
            elif index == 0 and self.data.part_count > 1:
                held = self._globals(count, (), part.tensors)[0][1:]  # Each part checks them anew.
            outputs, valid = self._parts(count, held, part.tensors)
            yield part, dict(zip(self._names, outputs, strict=True)), valid

    @torch.no_grad()
    def gather(
        self, count: int, names: Collection[str], elements: int, given: Values | None = None
    ) -> Values:
        """Return ``count`` values of each site, with every part's rows in their places."""
        sites, whole, start, warned = self.data.survey.sites, {}, 0, False
        has_rows = any(sites[name].is_inside(self.data.plates) for name in names)
        for size in chunks(count, elements):
            draws = slice(start, start + size)
            some = None if given is None else {name: value[draws] for name, value in given.items()}
            for part, values, valid in self(size, some):
                if not (warned or valid.all()):
                    self._warn(part, valid, some)
                    warned = True
                for name, value in values.items():
                    if name not in whole:
                        shape = full_shape(sites[name], self.data, value.shape[1:])
                        whole[name] = self.data.demoted(value[:0]).new_empty(count, *shape)
                    whole[name][draws][self._rows(name, part, value)] = value.to(whole[name])
                if not has_rows:
                    break
            start += size
        return whole

    def _cut(self, given: Values, part: Part) -> list[Tensor]:
        return [value[self._rows(name, part, value)] for name, value in given.items()]

    def _warn(self, part: Part, valid: Tensor, given: Values | None) -> None:
        first, fault = int(valid.logical_not().nonzero()[0]), None
        if given is not None:
            fault = self._parts.fault(*(x[first] for x in self._cut(given, part)), *part.tensors)
        warnings.warn(
            f"{int((~valid).sum()):,} of {len(valid):,} draws give a distribution parameters that "
            "it does not allow, so what follows from it is wrong in those draws. Check the model's "
            f"arguments, and give its sites priors that it can use. {fault or ''}".strip(),
            FitWarning,
            stacklevel=frames.user_level(),
        )

    def _rows(self, name: str, part: Part, like: Tensor) -> tuple[Any, ...]:
        """The index of a part's rows in the draws of a site over all rows."""
        site, positions = self.data.survey.sites[name], self.data.positions(part.tensors)
        if not site.is_inside(positions) or not site.shape:
            return (slice(None),)
        index = [torch.arange(size, device=like.device) for size in site.shape]
        for plate in site.plates:
            if plate.name in positions and (axis := site.axis(plate)) is not None:
                index[axis] = positions[plate.name].to(like.device)
        return (slice(None), *torch.meshgrid(index, indexing="ij"))

    def _draw_globals(self, *part: Tensor) -> tuple[Tensor, ...]:
        guide = placed_pair(self.data.model, self.guide)[1]
        with self.data.bind(part) as call:
            trace = poutine.trace(guide).get_trace(*call[0], **call[1])
        values: dict[str, Any] = {
            name: site["value"]
            for name, site in trace.iter_stochastic_nodes()
            if not site_is_subsample(site)
            and not any(frame.name in self.data.row_plates for frame in site["cond_indep_stack"])
            and not isinstance(site["fn"], Delta)  # It follows from the sites before it.
        }
        self._held = list(values)
        return torch.zeros(()), *values.values()  # A recording must return something.

    def _run_part(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        held, part = dict(zip(self._held, tensors, strict=False)), tensors[len(self._held) :]
        with Hold(held), self.data.bind(part) as call:
            values = self.run(call, self.data.positions(part))
        self._names = list(values)
        return tuple(map(torch.as_tensor, values.values()))


def full_shape(site: TracedSite, data: Data, of_part: Sequence[int] | None = None) -> torch.Size:
    """A site's shape over all the rows of the plates that ``data`` subsamples."""
    shape = list(site.shape if of_part is None else of_part)
    for plate in site.plates:
        if plate.name in data.plates and (axis := site.axis(plate)) is not None:
            shape[axis] = plate.full_size or plate.size
    return torch.Size(shape)
