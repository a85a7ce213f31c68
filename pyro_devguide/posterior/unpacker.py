"""Maps between one unconstrained vector and the values of a model's sites."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.data.sources import Data
from pyro_devguide.errors import INVALID
from pyro_devguide.model.handlers import Hold, Values, full_plates
from pyro_devguide.model.probes import init_to_origin
from pyro_devguide.model.supports import bijection
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.coordinates import PriorEntries
from pyro_devguide.posterior.noncentred import Noncentred
from pyro_devguide.rng import borrowed_generators

_MOST_NAMES = 10


class Unpacker(Noncentred):
    """A guide with no parameters, which gives the sites their shares of a vector.

    The vector is the point that it is `at`, else a draw from ``posterior()``. Going through a guide
    keeps constraints, plates and placement as they are in every other guide.
    """

    _finds_coordinates = False
    _point: Tensor | None = None
    posterior: Callable[[], Any] | None = None

    @classmethod
    def of(cls, data: Data, request: Request, init: Program, strict: bool = False) -> Unpacker:
        """``init`` is `start`'s ``init_loc_fn``, if ``strict`` or the model runs with it."""

        def tolerant(site: Any) -> Tensor:
            try:
                return init(site)
            except NotImplementedError:  # An improper prior has no draws.
                return init_to_origin(site)

        try:
            with poutine.block(), pyro.validation_enabled(False):
                unpacker = cls(data.model, tolerant, device=request.device, dtype=request.dtype)
                return unpacker.initialize(*data.call[0], **data.call[1])
        except INVALID:
            if strict or init is data.survey.init:
                raise
        return cls.of(data, request, data.survey.init)

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._point is not None:
            return self._point
        if self.posterior is None:
            return self._init_loc()
        return pyro.sample("dg.fit.latent", self.posterior(), infer={"is_auxiliary": True})

    @contextmanager
    def at(self, point: Tensor) -> Iterator[None]:
        self._point = point
        try:
            yield
        finally:
            self._point = None

    def start(self) -> Tensor:
        return self._init_loc().detach().nan_to_num(0.0, 0.0, 0.0)

    def mask(self, names: Collection[str]) -> Tensor:
        """Which entries of the vector belong to some sites."""
        sites = self._layout.sites.items()
        flags = {name: torch.full_like(site.initial, name in names) for name, site in sites}
        return self._layout.flatten(flags) > 0

    def owners(self) -> np.ndarray:
        """The site of each entry of the vector."""
        sizes = [site.initial.numel() for site in self._layout.sites.values()]
        return np.repeat(np.array([*self._layout.sites], dtype=object), sizes)

    def entries(self, point: Tensor, call: Call) -> PriorEntries:
        """What the coordinates make of a point, as vectors. Other sites' entries mean nothing."""
        free = self._layout.split(point)
        found = self.follow(free, *call)
        return PriorEntries._make(
            self._layout.flatten(
                {n: found[n][field].expand_as(x) if n in found else x for n, x in free.items()}
            )
            for field in range(len(PriorEntries._fields))
        )

    def values_at(self, point: Tensor, call: Call) -> Values:
        """The sites' values at one point, by a run that can be recorded."""
        with self.at(point), poutine.mask(mask=False):
            return self(*call[0], **call[1])

    def contents(self) -> str:
        sites = list(self._layout.sites.values())
        shown = [f"{site.name!r} ({site.initial.numel()})" for site in sites[:_MOST_NAMES]]
        return ", ".join(shown + ["..."] * (len(sites) > _MOST_NAMES))

    def constrain(self, points: Tensor, call: Call) -> Values:
        """Each site's values at the rows of ``points``, over all the rows of its plates."""
        layout = self._layout
        if not self._moving(layout.sites, *call):
            return {n: layout.sites[n].constrain(x) for n, x in layout.split(points).items()}
        rows = []
        with full_plates(), self._taking_all_rows(), borrowed_generators():
            for pieces in map(layout.split, points):
                sites = self._summary_sites(pieces, *call)
                rows.append({name: sites[name].constrain(x) for name, x in pieces.items()})
        return {name: torch.stack([row[name] for row in rows]) for name in layout.sites}

    def unconstrain(self, given: Mapping[str, Any], call: Call) -> Tensor:
        layout = self._layout
        for name in sorted(given.keys() ^ layout.sites.keys()):
            problem = "is not a continuous latent site" if name in given else "needs a value"
            raise ValueError(f"Site {name!r} {problem}. The vector holds {self.contents()}.")
        values, batch = {}, None
        for name, site in layout.sites.items():
            values[name] = value = site.place.working.move(torch.as_tensor(given[name]))
            shape = site.transform.forward_shape(site.initial.shape)
            batch = value.shape[: value.dim() - len(shape)][:1] if batch is None else batch
            if value.shape != (*batch, *shape):
                raise ValueError(
                    f"Site {name!r} needs shape {(*batch, *shape)}, not {tuple(value.shape)}."
                )
        if not self._moving(layout.sites, *call):
            return self._packed(values, {n: s.support for n, s in layout.sites.items()}, batch)
        rows = (
            [{n: v[i] for n, v in values.items()} for i in range(batch[0])] if batch else [values]
        )
        points = [self._packed(row, self._supports(row, call), ()) for row in rows]
        return torch.stack(points) if batch else points[0]

    def _supports(self, values: Values, call: Call) -> dict[str, Any]:
        held = _Supports(values)
        with full_plates(), borrowed_generators():
            self._call_of(*self._all_rows(*call)).dry_run(held)
        return held.supports

    def _packed(self, values: Values, supports: Mapping[str, Any], batch: Any) -> Tensor:
        pieces = []
        for name, value in values.items():
            if not supports[name].check(value).all():
                raise ValueError(f"The value of site {name!r} is outside {supports[name]}.")
            piece = bijection(supports[name]).inv(value).reshape(*batch, -1)
            pieces.append(self._layout.place.move(piece))
        return torch.cat(pieces, -1)


class _Supports(Hold):
    """Notes the supports that the sites have, given the values of those before them."""

    def __init__(self, values: Values) -> None:
        super().__init__(values)
        self.supports: dict[str, Any] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            self.supports[msg["name"]] = msg["fn"].support
