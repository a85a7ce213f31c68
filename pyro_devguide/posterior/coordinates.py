r"""Non-centred coordinates, in which a site's spread does not depend on the sites before it.

An entry :math:`z` whose prior has location :math:`m` and scale :math:`s` is written as

.. math:: z = w m + (1 - w) a + s \sqrt{w} u, \qquad w = 1 / (1 + q s^2).

If the rest of the model tells as much of :math:`z` as a normal observation :math:`a` of precision
:math:`q` would, then :math:`u` is standard normal whatever :math:`m` and :math:`s` are. The share
:math:`w` runs from 1, the usual non-centred form, to 0, the centred one. Gorinova, Moore and
Hoffman (2020) learn a fixed share; letting it follow the scale, after Kleppe (2019), also serves
a posterior that reaches both ends.

The map is one to one for any :math:`q` and :math:`a`, so a poor choice costs speed and no accuracy.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Set
from functools import partial
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch import distributions as td

from pyro_devguide.model.dry_run import Done, PlacedCall
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.initial import is_enumerated
from pyro_devguide.model.kinds import bare
from pyro_devguide.model.layout import Layout
from pyro_devguide.model.supports import bijection, is_half_line, round_into
from pyro_devguide.model.survey import Survey

_LOCATION_SCALE = (td.Normal, td.LogNormal, td.StudentT, td.Cauchy, td.Laplace, td.Gumbel)
_LOCATION_SCALE += (dist.Logistic, dist.SoftLaplace)  # type: ignore[assignment]
_FEW = 4


class PriorEntries(NamedTuple):
    """A site's unconstrained values, and the prior of each given the entries before it."""

    value: Tensor
    loc: Tensor
    scale: Tensor
    unit: Tensor
    """How far the value moves for a unit of its coordinate."""


class Coordinates(torch.nn.Module):
    """How far each latent entry is non-centred.

    ``precision`` and ``anchor`` are :math:`q` and :math:`a`, laid out like the latent vector.

    Where ``power`` is not zero, the precisions grow as that power of an entry of ``noises``. An
    angle has no funnel, but its density repeats for ever. It gets the turn around its anchor.
    """

    precision: Tensor
    anchor: Tensor
    power: Tensor
    coupling: Tensor
    coupled: str | None = None

    def __init__(self, scaled: Set[str], angles: Set[str], noises: Set[str], like: Tensor) -> None:
        super().__init__()
        self.scaled, self.angles = frozenset(scaled), frozenset(angles)
        self.noises = sorted(noises)
        for name in ("precision", "anchor", "power"):
            self.register_buffer(name, torch.zeros_like(like))

    def clone(self) -> Coordinates:
        return copy.deepcopy(self, {id(buffer): buffer.clone() for buffer in self.buffers()})

    def couple(self, name: str, precision: Tensor) -> None:
        """Give one site's entries a whole matrix for their precision, as collinear data need."""
        self.coupled = name
        self.register_buffer("coupling", precision)

    @classmethod
    def of(cls, call: PlacedCall, layout: Layout, survey: Survey) -> Coordinates | None:
        """Coordinates for the angles, and the sites whose scale follows other latent sites."""
        start = layout.flatten({name: site.initial for name, site in layout.sites.items()})
        start = start.detach().nan_to_num(0.0, 0.0, 0.0)
        among = {name for name in layout.sites if not survey.sites[name].masked}

        def priors(point: Tensor) -> dict[str, Any]:
            reader = _Reader(layout, layout.split(point), among)
            call.dry_run(reader)
            return reader.priors

        def differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
            pairs: dict[str, Any] = {
                n: (_size(one[n]), _size(other[n])) for n in one.keys() & other.keys()
            }
            return {n for n, (a, b) in pairs.items() if a is not None and not torch.equal(a, b)}

        here = priors(start)
        angles = {name for name in among if survey.sites[name].is_angle}
        scaled = differing(here, priors(start + 0.1 * torch.rand_like(start)))
        if scaled:  # Not those that follow the model's own noise, such as dropout's.
            scaled -= differing(here, priors(start))
        # Only as many latent values as there are observations can leave their noise near zero.
        saturated = layout.size >= survey.size("observed")
        few = (n for n in among - scaled if saturated and survey.sites[n].shape.numel() <= _FEW)
        noises = sorted(name for name in few if is_half_line(layout.sites[name].support))[:_FEW]
        if noises and scaled:  # The first of a chain of states is observed too.
            scaled |= {name for name, prior in here.items() if isinstance(prior, td.Normal)}
        return cls(scaled, angles, set(noises), start) if scaled or angles else None

    def follow(self, call: PlacedCall, layout: Layout, free: Values) -> dict[str, PriorEntries]:
        """Run the model as far as the last site that changes, given each site's coordinates."""
        follower = _Follower(layout, free, self)
        call.dry_run(follower)
        return follower.entries


def standardise(entries: PriorEntries, precision: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates of some entries, and how far an entry moves for a unit of its coordinate."""
    share = 1 / (1 + precision * entries.scale.square())
    unit = entries.scale * share.sqrt()
    return (entries.value - share * entries.loc - (1 - share) * anchor) / unit, unit


def location_and_scale(prior: Any) -> tuple[Tensor, Tensor] | None:
    """Those of the unconstrained value. For a skewed family, a normal's that is near it."""
    if isinstance(prior, _LOCATION_SCALE):
        return prior.loc, prior.scale
    if isinstance(prior, td.HalfNormal | td.HalfCauchy):
        return prior.scale.log(), torch.ones_like(prior.scale)
    if isinstance(prior, td.Exponential):
        return -prior.rate.log(), torch.ones_like(prior.rate)
    if isinstance(prior, td.Gamma):
        return (prior.concentration / prior.rate).log(), prior.concentration.rsqrt()
    if isinstance(prior, td.Beta):
        ones, zeros = prior.concentration1, prior.concentration0
        return (ones / zeros).log(), (1 / ones + 1 / zeros).sqrt()
    return None


def _size(prior: Any) -> Tensor | None:
    """What makes a funnel if it varies. A location that moves only makes a correlation."""
    if isinstance(prior, td.MultivariateNormal):
        return prior.scale_tril
    found = location_and_scale(prior)
    return found and (found[1] if isinstance(prior, _LOCATION_SCALE) else found[0] + found[1])


def _noncentred(prior: Any, free: Tensor, precision: Tensor, anchor: Tensor) -> PriorEntries:
    is_joint = isinstance(prior, td.MultivariateNormal)
    if is_joint:
        loc, scale = prior.loc, prior.scale_tril.diagonal(0, -2, -1)
    else:
        loc, scale = location_and_scale(prior)  # type: ignore[misc]
    share = 1 / (1 + precision * scale.square())
    unit = scale * share.sqrt()
    own = (1 - share) * anchor + unit * free
    if is_joint:  # Each entry's location follows those before it: one triangular system.
        below = prior.scale_tril.tril(-1)
        system = prior.scale_tril - share[..., None] * below
        right = (own - (1 - share) * loc)[..., None]
        noise = torch.linalg.solve_triangular(system, right, upper=False)
        loc = loc + (below * noise.mT).sum(-1)
    return PriorEntries(share * loc + own, loc, scale, unit)


def _coupled(prior: Any, free: Tensor, precision: Tensor, anchor: Tensor) -> PriorEntries:
    """The same with a matrix for ``precision``. Only the product of the units has a meaning."""
    if isinstance(prior, td.MultivariateNormal):
        loc, factor = prior.loc.reshape(-1), prior.scale_tril.reshape(precision.shape)
        scale, colour = factor.diagonal(), partial(torch.matmul, factor)
        weighted = factor.T @ precision
        inner = weighted @ factor
    else:
        loc, scale = (x.expand_as(free).reshape(-1) for x in location_and_scale(prior) or ())
        weighted, colour = scale[:, None] * precision, partial(torch.mul, scale)
        inner = weighted * scale
    root = torch.linalg.cholesky(torch.eye(len(loc), dtype=loc.dtype, device=loc.device) + inner)
    pull = (weighted @ (anchor.reshape(-1) - loc))[:, None]
    whitened = torch.linalg.solve_triangular(root, pull, upper=False) + free.reshape(-1, 1)
    value = loc + colour(torch.linalg.solve_triangular(root.T, whitened, upper=True)[:, 0])
    return PriorEntries._make(
        x.reshape(free.shape) for x in (value, loc, scale, scale / root.diagonal())
    )


def _on_circle(free: Tensor, anchor: Tensor) -> PriorEntries:
    turned = anchor + 2 * math.pi * free.sigmoid()
    angle = turned - 2 * math.pi * (turned.detach() / (2 * math.pi)).floor() - math.pi
    unit = 2 * math.pi * free.sigmoid() * (-free).sigmoid()
    return PriorEntries(angle, anchor, torch.ones_like(anchor), unit)


class _Reader(Messenger):
    """Gives latent sites the images of unconstrained values, and notes the wanted ones' priors."""

    def __init__(self, layout: Layout, free: Values, wanted: Collection[str]) -> None:
        super().__init__()
        self.layout, self.free, self.wanted = layout, free, wanted
        self.priors: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        name, prior = msg["name"], msg["fn"]
        if name in self.wanted:
            self.priors[name] = bare(prior)
        if name in self.layout.sites:
            value = self._unconstrained(name)
            if len(self.priors) == len(self.wanted):
                raise Done
            place = self.layout.sites[name].place
            msg["value"] = round_into(bijection(prior.support)(value), prior.support, place)
        elif msg["value"] is None and is_enumerated(msg):
            msg["value"] = prior.enumerate_support()[0]  # Any will do, if it is always the same.

    def _unconstrained(self, name: str) -> Tensor:
        return self.free[name]


class _Follower(_Reader):
    """A run of the model that maps non-centred values to those of its sites."""

    def __init__(self, layout: Layout, free: Values, coordinates: Coordinates) -> None:
        super().__init__(layout, free, coordinates.scaled | coordinates.angles)
        self.coordinates = coordinates
        self.precisions = layout.split(coordinates.precision)
        self.anchors = layout.split(coordinates.anchor)
        self.entries: dict[str, PriorEntries] = {}
        powers = layout.split(coordinates.power) if coordinates.noises else {}
        terms = [(free[n] * powers[n]).reshape(-1, powers[n].numel()) for n in coordinates.noises]
        self.gain = torch.cat(terms, -1).sum(-1).exp() if terms else None  # for each particle

    def _unconstrained(self, name: str) -> Tensor:
        if name not in self.wanted:
            return self.free[name]
        free, precision, anchor = self.free[name], self.precisions[name], self.anchors[name]
        if self.gain is not None:
            leading = free.shape[: free.dim() - anchor.dim()]
            precision = precision * self.gain.reshape(leading + (1,) * anchor.dim())
        if name in self.coordinates.angles:
            entries = _on_circle(free, anchor)
        elif name == self.coordinates.coupled:
            entries = _coupled(self.priors[name], free, self.coordinates.coupling.to(free), anchor)
        else:
            entries = _noncentred(self.priors[name], free, precision, anchor)
        self.entries[name] = entries
        return entries.value
