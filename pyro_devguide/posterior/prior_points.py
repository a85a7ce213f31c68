"""Draws from a model's prior, as points of its density's vector."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_devguide.calls import Call
from pyro_devguide.errors import INVALID
from pyro_devguide.model.dry_run import Done
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.kinds import bare
from pyro_devguide.model.supports import bijection
from pyro_devguide.model.vectorized import Vectorized
from pyro_devguide.posterior.coordinates import PriorEntries, location_and_scale, standardise
from pyro_devguide.posterior.unpacker import Unpacker

_MOST_SITES = 200  # Recording more takes longer than the search that the draws serve.
_MOST_UNBATCHED = 64


class PriorPoints:
    """Called with a count, gives up to that many rows. Those that overflow are left out."""

    def __init__(self, unpacker: Unpacker, call: Call) -> None:
        self.unpacker, self.call = unpacker, call
        self._runs = Vectorized(self._run, independent=True)

    @torch.no_grad()
    def __call__(self, count: int) -> Tensor:
        if len(self.unpacker._layout.sites) <= _MOST_SITES:
            with suppress(*INVALID):  # The model need not run all over a vague prior.
                function = self._runs.prepare(())
                is_batched = function is not None and function.graph.can_be_mapped
                (points,), _ = self._runs(count if is_batched else min(count, _MOST_UNBATCHED))
                return points[points.isfinite().all(1)]
        return self.unpacker.start()[None][:0]

    def _run(self) -> Sequence[Tensor]:
        drawing = _Drawing(self.unpacker)
        self.unpacker._call_of(*self.call).dry_run(drawing)
        layout = self.unpacker._layout
        free = {name: drawing.free.get(name, site.initial) for name, site in layout.sites.items()}
        return [layout.flatten(free)]


class _Drawing(Messenger):
    """Draws each latent site, notes its coordinates in ``free``, and stops after the last."""

    def __init__(self, unpacker: Unpacker) -> None:
        super().__init__()
        self.layout, self.coordinates = unpacker._layout, getattr(unpacker, "coordinates", None)
        self.free: Values = {}
        if self.coordinates is not None:
            self.precisions = self.layout.split(self.coordinates.precision)
            self.anchors = self.layout.split(self.coordinates.anchor)

    def _pyro_sample(self, msg: Any) -> None:
        if (site := self.layout.sites.get(msg["name"])) is None:
            return
        prior, transform = msg["fn"], bijection(msg["fn"].support)
        shape = transform.inverse_shape(prior.shape())
        value = 2 * torch.randn(shape, dtype=site.initial.dtype, device=site.initial.device)
        is_angle = self.coordinates is not None and site.name in self.coordinates.angles
        if not is_angle:  # Its sampler cannot be recorded, and this covers its one turn.
            with suppress(NotImplementedError):  # A flat prior has no draws.
                value = transform.inv(prior.sample())
        if value.shape == site.initial.shape:  # It is not so in a minibatch.
            self.free[site.name] = self._coordinates_of(site.name, bare(prior), value)
        if site.name == next(reversed(self.layout.sites)):
            raise Done
        msg["value"] = transform(value)

    def _coordinates_of(self, name: str, prior: Any, value: Tensor) -> Tensor:
        if self.coordinates is None or name not in self.coordinates.scaled:
            return value
        if (found := location_and_scale(prior)) is None:
            return torch.randn_like(value)
        entries = PriorEntries(value, *found, found[1])
        return standardise(entries, self.precisions[name], self.anchors[name])[0]
