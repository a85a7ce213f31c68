"""Lets the data choose how far each entry is non-centred, in turns with the search for a start.

In the right coordinates the mode is about that of the scales' marginal posterior, with the effects
integrated out, so a search no longer runs down the funnel.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.fitting.gaussian.coupling import FARTHEST, couple
from pyro_devguide.fitting.gaussian.curvature import scales_at
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.start import Search
from pyro_devguide.posterior.coordinates import Coordinates, PriorEntries, standardise

_MOST_TURNS = 6
_PROBES = 32
_SETTLED = 0.15  # The root mean square change in the log of an entry's unit.
_POWERS = (-2.0, -1.0, 1.0)  # A precision is one of these powers of an sd, variance or precision.
_SHARPENING = 8.0  # The log of a gain in precision that drowns all other information.


class Move(NamedTuple):
    """A point in new coordinates, and the factor by which its distances have grown."""

    point: Tensor
    growth: Tensor


def choose_coordinates(density: TrainingDensity, search: Search, guesses: Tensor) -> Tensor:
    """Set the density's coordinates, and return the point with the best ELBO that was seen."""
    coordinates: Coordinates = density.unpacker.coordinates
    gaussian, points = search.gaussian, guesses
    changed = density.unpacker.mask(coordinates.scaled | coordinates.angles)
    best, best_elbo = (_copy(coordinates), guesses[0]), -math.inf
    for _ in range(_MOST_TURNS):
        elbo = search.approach(points)
        gain, best_elbo = elbo - best_elbo, max(elbo, best_elbo)
        if not gain > -3:
            break
        point, growth = _update(density, gaussian.anchor.loc, gaussian.sds().detach())
        best, points = (_copy(coordinates), point), point[None]
        gaussian.move_to(gaussian.approximate(point, gaussian.sds().detach() * growth))
        if gain < 3 and growth[changed].log().square().mean() < _SETTLED**2:
            break
    coordinates.load_state_dict(best[0])
    return best[1]


def recentre(density: TrainingDensity, points: Tensor) -> Tensor:
    """Choose the coordinates again, for a trained guide's draws. Return about the same points."""
    centre = points.mean(0)
    sds = scales_at(density.value_and_grad, centre[None])[0].minimum(points.std(0))
    move = _update(density, centre, sds)
    if density.unpacker.coordinates.noises:
        move = _follow_noise(density, move, sds * move.growth)
    points = move.point + (points - centre) * move.growth
    coupled = couple(density, move.point, sds * move.growth)
    return torch.randn_like(points).where(coupled, points)


@torch.no_grad()
def _update(density: TrainingDensity, point: Tensor, sds: Tensor) -> Move:
    unpacker = density.unpacker
    coordinates: Coordinates = unpacker.coordinates
    entries = unpacker.entries(point, density.data.call)
    precision, anchor = _observations(density, point, sds, entries, FARTHEST)
    move = _move(density, point, entries, precision, anchor)
    angles = unpacker.mask(coordinates.angles)
    coordinates.anchor.copy_(entries.value.where(angles, coordinates.anchor))
    # Near the cut in the circle, an angle's coordinate had been stretched.
    return Move(move.point * ~angles, (1 / (point / 2).cosh() ** 2).where(angles, move.growth))


def _observations(
    density: TrainingDensity, point: Tensor, sds: Tensor, entries: PriorEntries, reach: float
) -> tuple[Tensor, Tensor]:
    """For each entry, the normal observation that has the density's slope and curvature."""
    scaled = density.unpacker.mask(density.unpacker.coordinates.scaled)
    # The other sites stay put. Random probes average out the coupling between many entries.
    if 0 < scaled.sum() <= 2 * _PROBES:
        signs = (torch.arange(len(point), device=point.device) == scaled.nonzero()).to(point)
    else:
        signs = torch.randn_like(point.expand(_PROBES, -1)).sign() * scaled
    probes = torch.cat([point + signs * sds, point - signs * sds])
    values, gradients = density.value_and_grad(probes)
    signs = signs * values.isfinite().view(2, -1, 1).all(0)
    (ahead, behind), counts = gradients.chunk(2), signs.abs().sum(0)
    curvature = ((behind - ahead) * signs).sum(0) / (2 * counts * sds * entries.unit.square())
    slope = ((ahead + behind) * signs.abs()).sum(0) / (2 * counts * entries.unit)

    precision = (curvature - entries.scale**-2).clamp(min=0)
    pull = slope + (entries.value - entries.loc) / entries.scale.square()
    offset = (pull / precision.sqrt()).clamp(-reach, reach) / precision.sqrt()
    return precision, entries.value + offset.nan_to_num(0.0, 0.0, 0.0)


def _move(
    density: TrainingDensity,
    point: Tensor,
    entries: PriorEntries,
    precision: Tensor,
    anchor: Tensor,
) -> Move:
    coordinates: Coordinates = density.unpacker.coordinates
    free, unit = standardise(entries, precision, anchor)
    sound = density.unpacker.mask(coordinates.scaled) & free.isfinite()
    gain = (coordinates.power @ point).exp()
    coordinates.precision.copy_((precision / gain).where(sound, coordinates.precision))
    coordinates.anchor.copy_(anchor.where(sound, coordinates.anchor))
    return Move(free.where(sound, point), (entries.unit / unit).where(sound, 1.0))


@torch.no_grad()
def _follow_noise(density: TrainingDensity, move: Move, sds: Tensor) -> Move:
    """Tie the precisions to the scale of the observations' noise, if some entry is that scale.

    Effects that can match every observation make a second funnel, as the noise goes to zero. Far
    down it, the observations that the entries stand for are the data themselves.
    """
    unpacker, point = density.unpacker, move.point
    coordinates: Coordinates = unpacker.coordinates
    scaled, before = unpacker.mask(coordinates.scaled), _copy(coordinates)
    entries = unpacker.entries(point, density.data.call)
    observed = density.data.survey.size("observed")
    for column, power in itertools.product(unpacker.mask(coordinates.noises).nonzero(), _POWERS):
        coordinates.power[column] = power
        coordinates.precision.mul_((-power * point[column]).exp())
        far = point.clone()
        far[column] += _SHARPENING / power
        there = unpacker.entries(far, density.data.call)
        precision, anchor = _observations(density, far, sds, there, math.inf)
        pinned = scaled & (precision * there.scale.square() > 100)
        precision = precision * math.exp(-_SHARPENING)
        shares = (precision / before["precision"])[pinned]
        # One entry for each observation. More would still be free to move together.
        if 0.75 * observed < (shares > 0.1).sum() <= observed and 0.3 < shares.nanmedian() < 1.3:
            tied = _move(density, point, entries, precision, anchor)
            return Move(tied.point, move.growth * tied.growth)
        coordinates.load_state_dict(before)
    return move


def _copy(coordinates: Coordinates) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in coordinates.state_dict().items()}
