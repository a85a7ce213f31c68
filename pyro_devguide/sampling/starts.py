"""Finds a point with a density for each chain, or says which site has none."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import NoReturn

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.errors import INVALID, listed
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.unpacker import Unpacker

_TRIES = 100  # For each chain, as in Pyro.
_TURNS = 30


class NotInTheseCoordinates(ValueError):
    """Values that the user gave could not be written in non-centred coordinates."""

    def __str__(self) -> str:
        return "These values have no non-centred form. Pass full_mass=False for the model's own."


def dispersed(density: TrainingDensity, chains: int) -> Tensor:
    """Uniform within 2 of the origin, as in Stan; else around the guesses that the priors give."""
    origin = density.guesses.new_zeros(chains, density.size)
    guesses = density.guesses[torch.arange(chains, device=density.device) % 2]

    def propose(attempt: int) -> Tensor:
        noise = 4 * torch.rand_like(origin) - 2
        return origin + noise if attempt < 20 else guesses + noise * 0.8 ** (attempt - 20)

    return _first_possible(density, propose, _TRIES, "No start has a density")


def by_strategy(density: TrainingDensity, chains: int, strategy: Program) -> Tensor:
    def propose(attempt: int) -> Tensor:
        request = Request(dtype=density.dtype)
        starts = [Unpacker.of(density.data, request, strategy, strict=True) for _ in range(chains)]
        return _noncentred(density, torch.stack([each._init_loc().detach() for each in starts]))

    return _first_possible(density, propose, _TRIES, "No start from init_strategy has a density")


def at_values(density: TrainingDensity, values: Mapping[str, Tensor]) -> Tensor:
    """Each of ``values`` has a row for each chain."""
    points = _noncentred(density, density.unpacker.unconstrain(values, density.data.call))
    return _first_possible(density, lambda _: points, 1, "initial_params have no density")


def _first_possible(
    density: TrainingDensity, propose: Callable[[int], Tensor], tries: int, fault: str
) -> Tensor:
    points = propose(0)
    for attempt in range(1, tries + 1):
        values, gradients = density.value_and_grad(points)
        possible = values.isfinite() & gradients.isfinite().all(1)
        if possible.all():
            return points
        if attempt < tries:
            points = points.where(possible[:, None], propose(attempt))
    if tries > 1 and possible.any():
        return points.where(possible[:, None], points[possible][0])
    _blame(density, points[~possible][0], gradients[~possible][0], fault)


def _blame(density: TrainingDensity, point: Tensor, gradient: Tensor, fault: str) -> NoReturn:
    if (lost := ~(gradient.isfinite() & point.isfinite())).any():
        sites = listed(density.unpacker.owners()[lost.cpu().numpy()])
        raise ValueError(f"{fault} with a finite gradient: look at {sites}.")
    try:
        with poutine.block(), pyro.settings.context(validate_infer=True), warnings.catch_warnings():
            warnings.filterwarnings("error", "The loss is", RuntimeWarning)
            density.run(point)
    except (*INVALID, RuntimeWarning) as error:
        raise ValueError(f"{fault}. {error}") from error
    raise ValueError(f"{fault}. Look for missing data, or for values outside a support.")


@torch.no_grad()
def _noncentred(density: TrainingDensity, centred: Tensor) -> Tensor:
    """Each turn settles the sites whose parents are settled, as a value is linear in its own."""
    if (coordinates := density.coordinates) is None:
        return centred
    changed, rows = density.unpacker.mask(coordinates.scaled | coordinates.angles), []
    tolerance = 100 * torch.finfo(centred.dtype).eps
    for wanted in centred:
        point = wanted * ~changed
        for _ in range(_TURNS):
            try:
                entries = density.unpacker.entries(point, density.data.call)
            except INVALID as error:
                raise NotInTheseCoordinates from error
            gaps = (wanted - entries.value).where(changed, 0)
            if (gaps.abs() <= tolerance * (wanted.abs() + entries.loc.abs() + entries.unit)).all():
                break
            point = point + (gaps / entries.unit).where(changed, 0).nan_to_num(0.0, 0.0, 0.0)
        else:
            raise NotInTheseCoordinates
        rows.append(point)
    return torch.stack(rows)
