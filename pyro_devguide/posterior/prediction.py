"""Predictions for new arguments, from the part of a posterior that still applies to them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.data.sources import Data
from pyro_devguide.errors import first_line
from pyro_devguide.model.handlers import Collect, Values, full_plates
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.survey import Survey
from pyro_devguide.posterior.alignment import Alignment, arrays_in, overlap
from pyro_devguide.posterior.draws import Sampler, predicted
from pyro_devguide.posterior.sweep import Sweep

_FAULTS = (RuntimeError, ValueError, IndexError, AssertionError)


class Prediction:
    """The model on ``call``, over all its rows. ``keep`` and ``redraw`` override the rule.

    ``by_position`` names the latent sites that keep entries which no argument vouches for.
    """

    def __init__(
        self, sampler: Sampler, call: Call, keep: Collection[str], redraw: Collection[str]
    ) -> None:
        fitted, model = sampler.data, sampler.data.user_model
        with full_plates():
            old = Survey.of(model, *fitted.call) if fitted.row_plates else fitted.survey
            self.data = Data(model, call, _survey(model, call, fitted.call))
        self._sampler, self._keep, self._redraw = sampler, keep, redraw
        alignment, sites = (
            Alignment(model, (fitted.call, call), old, self.survey),
            self.survey.sites,
        )
        _refuse_columns(alignment)
        latent = [n for n in fitted.reported(*LATENT) if n in sites and sites[n].kind in LATENT]
        if lacking := {*keep} & {*self.survey.names(*LATENT)} - {*latent}:
            raise ValueError(f"Site {min(lacking)!r} cannot be kept: it has no posterior or value.")
        masks = {
            name: alignment.existed(name) if name in keep else alignment.unchanged(name)
            for name in latent
            if name not in redraw
        }
        self._kept = {name: mask for name, mask in masks.items() if mask.any()}
        self.by_position = [name for name in alignment.by_position if name in self._kept]

    @property
    def survey(self) -> Survey:
        return self.data.survey

    def draw(self, count: int, names: Sequence[str]) -> Values:
        posterior = self._sampler.draws(count, list(self._kept))
        held = {name: _resized(posterior[name], mask.shape) for name, mask in self._kept.items()}
        partly = {name: mask for name, mask in self._kept.items() if not mask.all()}
        guide, options = self._sampler.guide, (self._redraw, self._keep, partly)
        run = partial(predicted, self.data.model, guide, names, *options)
        elements = 8 * (1 + self.survey.size(*LATENT, "observed", "deterministic"))
        with full_plates():
            return Sweep(self.data, guide, run).gather(count, names, elements, held)


def _resized(draws: Tensor, shape: torch.Size) -> Tensor:
    if draws.shape[1:] == shape:
        return draws
    resized = draws.new_zeros(len(draws), *shape)
    common = (slice(None), *overlap(list(zip(draws.shape[1:], shape, strict=True))))
    resized[common] = draws[common]
    return resized


def _survey(model: Program, call: Call, fitted: Call) -> Survey:
    passed = Collect(observed=True)
    try:
        return Survey.of(passed(model), *call)
    except _FAULTS as error:
        place = f"after site {[*passed.values][-1]!r}" if passed.values else "before any site"
        raise ValueError(
            f"The model fails on these arguments, {place}: {first_line(error) or type(error)}. "
            f"They have the shapes {_shapes(model, call)}, and those of the fit had "
            f"{_shapes(model, fitted)}."
        ) from error


def _refuse_columns(alignment: Alignment) -> None:
    """A column in place of a vector would broadcast to a square, with no error."""
    old, new = alignment.old.sites, alignment.new.sites
    grown = [name for name in old if name in new and len(new[name].shape) > len(old[name].shape)]
    for name, (before, now) in alignment.arguments.items():
        if grown and now.dim() > before.dim() and now.shape[-1] == 1:
            raise ValueError(
                f"Argument {name} has the shape {tuple(now.shape)}, and had {tuple(before.shape)} "
                f"in the fit. That gives site {grown[0]!r} the shape {tuple(new[grown[0]].shape)}. "
                "Drop its last dimension."
            )


def _shapes(model: Program, call: Call) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in sorted(arrays_in(model, call).items())[:10]}
