"""Run the start of a model ahead of time, for what only the model knows.

A guide runs before its model, yet needs the rows that the model's plates will take and the bounds
that its supports will have. Each rehearsal is hidden from outer handlers, and stops as soon as it
has its answer.
"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy
import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.distributions import Transform

from pyro_devguide.guides.layout import DATA, LATENTS, Layout, Site
from pyro_devguide.guides.whole import whole_plates
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.choice import FAULTS
from pyro_devguide.placement.place import map_tensors
from pyro_devguide.placement.rng import private_rng


class Done(BaseException):
    """Ends a rehearsal early. A model's own ``except Exception`` lets it pass."""


class Call(NamedTuple):
    """A model, the place in which it runs, and its arguments."""

    model: Callable[..., Any]
    ambient: Ambient
    args: Any
    kwargs: Any

    def run(self, witness: Messenger) -> None:
        self.ambient.run(self.model, self.args, self.kwargs, witness)

    def rehearse(self, witness: Messenger) -> None:
        with suppress(Done), poutine.block(), pyro.validation_enabled(False):
            self.run(witness)


class Rows(NamedTuple):
    """How the model is about to subsample one plate."""

    size: int
    indices: Any
    explicit: bool
    device: Any


class Understudy(Messenger):
    """Stands in for a guide, giving latent sites their starting values."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def _pyro_sample(self, msg: Any) -> None:
        site = self.layout.sites.get(msg["name"])
        if site is None or msg["is_observed"]:
            return
        value, shape = site.first_value, msg["fn"].shape()
        for dim in range(-value.dim(), -site.event_dim):
            if value.size(dim) != shape[dim]:
                value = value.narrow(dim, 0, 1)
        msg["value"] = value.expand(shape)


class _RowReader(Understudy):
    def __init__(self, layout: Layout, wanted: Collection[str] | None, seed: int | None) -> None:
        super().__init__(layout)
        self.wanted, self.seed = wanted, seed
        self.rows: dict[str, Rows] = {}
        # One plate's indices may be computed from another's, which must then be real.
        self.draws = any(plate.explicit for plate in layout.plates.values())

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            return super()._pyro_sample(msg)
        name, plate, explicit = msg["name"], msg["fn"], msg["value"] is not None
        if not explicit and not self.draws:
            count = min(plate.size, plate.subsample_size or plate.size)
            msg["value"] = torch.arange(count, device=plate.device)
        elif not explicit:
            # In the real run this plate is replayed, and takes nothing from the model's stream.
            seed = None if self.seed is None else self.seed + 1 + len(self.rows)
            device = torch.device(plate.device)
            with nullcontext() if seed is None else private_rng(device, seed=seed):
                msg["value"] = plate.sample()
        if self.wanted is None or name in self.wanted:
            self.rows[name] = Rows(plate.size, msg["value"], explicit, plate.device)
            if self.wanted is not None and len(self.rows) == len(self.wanted):
                raise Done


def read_rows(
    call: Call, layout: Layout, wanted: Collection[str] | None, seed: int | None = None
) -> dict[str, Rows]:
    """Learn how the model subsamples the ``wanted`` plates, or all of them.

    With a ``seed``, the model's own random numbers are those it will draw after that seed is set.
    """
    reader = _RowReader(layout, wanted, seed)
    with nullcontext() if seed is None else _repeatable(call.ambient.place.device, seed):
        call.rehearse(reader)
    return reader.rows


@contextmanager
def _repeatable(device: torch.device, seed: int) -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    try:
        with private_rng(device, seed=seed):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def draws_own_rows(call: Call, layout: Layout, wanted: Collection[str]) -> bool:
    """Whether the indices that the model gives its plates come from its own random numbers."""

    def rows(seed: int | None) -> dict[str, list[int]]:
        found = read_rows(call, layout, wanted, seed).items()
        return {name: torch.as_tensor(r.indices).tolist() for name, r in found if r.explicit}

    first = rows(None)
    # A small batch repeats by chance, so one comparison is not enough.
    if all(rows(None) == first for _ in range(8)):
        return False
    first = rows(0)
    if all(rows(0) == first for _ in range(8)):
        return True
    raise ValueError(
        f"The model picks new rows for plate {', '.join(map(repr, first))} each time it runs, from "
        "an iterator or a generator of its own, so a guide cannot know which rows come next. "
        "Pass the indices to the model as an argument, or use subsample_size=."
    )


def with_all_rows(call: Call, layout: Layout, names: Collection[str] | None) -> Call:
    """Adapt a call so that, under :func:`whole_plates`, the named plates take every row."""
    if layout.draws_own_rows:
        names = None
    try:
        with whole_plates():
            partial = _partial_plates(call, layout, names)
            if partial:
                whole = {
                    id(rows.indices): torch.arange(rows.size, device=rows.indices.device)
                    for rows in partial.values()
                    if isinstance(rows.indices, torch.Tensor)
                }
                args, kwargs = map_tensors(lambda t: whole.get(id(t), t), (call.args, call.kwargs))
                call = call._replace(args=args, kwargs=kwargs)
                with private_rng(call.ambient.place.device):
                    call.rehearse(_BatchDetector(layout, partial))
                partial = _partial_plates(call, layout, names)
    except FAULTS as error:
        raise ValueError(
            "This needs every row of the model's plates, but the model fails on all rows with "
            "these arguments. Pass the full data, not a batch."
        ) from error
    if partial:
        raise ValueError(
            f"This needs every row of plate {', '.join(map(repr, partial))}, but the model takes "
            "only some. Pass arguments with which it takes them all, in order."
        )
    return call


class _BatchDetector(Understudy):
    """Fails if an observation has fewer rows than its plate."""

    def __init__(self, layout: Layout, plates: Collection[str]) -> None:
        super().__init__(layout)
        self.plates = plates

    def _pyro_post_sample(self, msg: Any) -> None:
        if not msg["is_observed"] or msg["infer"].get("_deterministic"):
            return
        for frame in msg["cond_indep_stack"]:
            dim = frame.name in self.plates and frame.dim and frame.dim - msg["fn"].event_dim
            if dim and msg["value"].dim() >= -dim and msg["value"].size(dim) != frame.size:
                raise ValueError(f"Site {msg['name']!r} observes a part of plate {frame.name!r}")


def _partial_plates(call: Call, layout: Layout, names: Collection[str] | None) -> dict[str, Rows]:
    with private_rng(call.ambient.place.device):
        found = read_rows(call, layout, None)
    return {
        name: rows
        for name, rows in found.items()
        if rows.explicit and (names is None or name in names)
        if torch.as_tensor(rows.indices).tolist() != list(range(rows.size))
    }


class SupportReader(Understudy):
    """Feeds a draw to the model site by site, and notes the support that each wanted site has.

    ``others`` holds the plates' indices and the values drawn by other parts of the guide.
    """

    def __init__(
        self,
        layout: Layout,
        unconstrained: Mapping[str, torch.Tensor],
        wanted: Collection[str],
        others: Mapping[str, torch.Tensor],
        transform_for: Callable[[Any], Transform],
    ) -> None:
        super().__init__(layout)
        self.unconstrained, self.wanted, self.others = unconstrained, wanted, others
        self.transform_for = transform_for
        self.sites: dict[str, Site] = {}
        # Starting values have no particle dimensions, so they suit a model that cannot broadcast.
        self.needs_draw = any(layout.sites[name].is_random for name in wanted)

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if msg["is_observed"]:
            return
        if name not in self.unconstrained:
            if self.needs_draw or site_is_subsample(msg):
                msg["value"] = self.others.get(name, msg["value"])
            return
        site = self._read(msg) if name in self.wanted else self.layout.sites[name]
        if self.needs_draw:
            msg["value"] = site.constrain(self.unconstrained[name])
        else:
            super()._pyro_sample(msg)

    def _read(self, msg: Any) -> Site:
        site = self.layout.sites[msg["name"]]
        if missing := site.depends_on - {DATA, LATENTS} - self.others.keys():
            raise ValueError(
                f"The support of site {site.name!r} depends on {', '.join(map(repr, missing))}, "
                "which this guide has not drawn. Put them in one guide, or list their guide "
                "earlier in an AutoGuideList."
            )
        support = map_tensors(site.place.working.move, msg["fn"].support)
        site = dataclasses.replace(site, support=support, transform=self.transform_for(support))
        self.sites[site.name] = site
        if len(self.sites) == len(self.wanted):
            raise Done
        return site
