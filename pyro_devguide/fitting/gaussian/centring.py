"""Lets the data choose how far each entry is non-centred, in turns with the search for a start.

In the right coordinates the mode is about that of the scales' marginal posterior, with the effects
integrated out, so a search no longer runs down the funnel.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.start import Search
from pyro_devguide.posterior.coordinates import Coordinates, Entries, standardise

_MOST_TURNS = 6
_PROBES = 32
_SETTLED = 0.15  # The root mean square change in the log of an entry's unit.
_FARTHEST_ANCHOR = 4.0  # In sds of the observation that it stands for.


def choose_coordinates(density: TrainingDensity, search: Search, guesses: Tensor) -> Tensor:
    """Set the density's coordinates, and return the point with the best ELBO that was seen."""
    coordinates: Coordinates = density.unpacker.coordinates
    gaussian, points = search.gaussian, guesses
    best, best_elbo = (_copy(coordinates), guesses[0]), -math.inf
    for _ in range(_MOST_TURNS):
        elbo = search.approach(points)
        if not elbo > best_elbo - 20:
            break
        point, change = _update(density, gaussian.anchor.loc, gaussian.sds().detach())
        gained, best_elbo = elbo - best_elbo, max(elbo, best_elbo)
        best, points = (_copy(coordinates), point) if gained > -3 else best, point[None]
        gaussian.move_to(gaussian.anchor._replace(loc=point))
        if change < _SETTLED and gained < 3:
            break
    coordinates.load_state_dict(best[0])
    return best[1]


@torch.no_grad()
def _update(density: TrainingDensity, point: Tensor, sds: Tensor) -> tuple[Tensor, float]:
    """Match each entry's normal observation to the slope and curvature of the density.

    Returns the same point in the new coordinates, and how much they changed.
    """
    coordinates: Coordinates = density.unpacker.coordinates
    scaled, angles = map(density.unpacker.mask, (coordinates.scaled, coordinates.angles))
    entries = density.unpacker.entries(point, density.data.call)
    _, unit = standardise(entries, coordinates.precision, coordinates.anchor)

    # The other sites stay put. Random probes average out the coupling between many entries.
    if scaled.sum() <= 4 * _PROBES:
        signs = (torch.arange(len(point), device=point.device) == scaled.nonzero()).to(point)
    else:
        signs = torch.randn_like(point.expand(_PROBES, -1)).sign() * scaled
    values, gradients = density.value_and_grad(torch.cat([point + signs * sds, point - signs * sds]))
    signs = signs * values.isfinite().view(2, -1, 1).all(0)
    (ahead, behind), counts = gradients.chunk(2), signs.abs().sum(0)
    curvature = ((behind - ahead) * signs).sum(0) / (2 * counts * sds * unit.square())
    slope = ((ahead + behind) * signs.abs()).sum(0) / (2 * counts * unit)

    precision = (curvature - entries.scale**-2).clamp(min=0)
    pull = slope + (entries.value - entries.loc) / entries.scale.square()
    offset = (pull / precision.sqrt()).clamp(-_FARTHEST_ANCHOR, _FARTHEST_ANCHOR) / precision.sqrt()
    anchor = entries.value + offset.nan_to_num(0.0, 0.0, 0.0)
    return _move(coordinates, entries, point, unit, precision, anchor, scaled, angles)


def _move(
    coordinates: Coordinates,
    entries: Entries,
    point: Tensor,
    unit: Tensor,
    precision: Tensor,
    anchor: Tensor,
    scaled: Tensor,
    angles: Tensor,
) -> tuple[Tensor, float]:
    free, new_unit = standardise(entries, precision, anchor)
    sound = scaled & free.isfinite()
    coordinates.precision.copy_(precision.where(sound, coordinates.precision))
    coordinates.anchor.copy_(anchor.where(sound, entries.value.where(angles, coordinates.anchor)))
    change = (new_unit / unit).log().where(sound, point * angles)
    moved = free.where(sound, point * ~angles)
    return moved, float((change.square().sum() / (scaled | angles).sum()).sqrt())


def _copy(coordinates: Coordinates) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in coordinates.state_dict().items()}
