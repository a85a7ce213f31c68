"""Finds out whether float32 is enough for a model, and says so where rounding still matters.

In float32 torch clamps probabilities at 1.2e-7, and the large terms of a count's density cancel.
So the density is computed in both precisions at some draws. If they differ by enough to matter,
the fit starts again in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import listed
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.whitened import WhitenedTrainer
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.model.vectorized import rounding_noise
from pyro_devguide.placement.choice import FAULTS, Request, gather, nominate
from pyro_devguide.placement.place import Place, is_half
from pyro_devguide.placement.promotion import InFloat64, has_float64
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.fingerprint import fingerprint_draws, log_terms
from pyro_devguide.thresholds import THRESHOLDS

_DRAWS, _FEWEST_DRAWS = 64, 8
_WORK = 2**24  # Numbers, for all the draws.


class NeedsFloat64(Exception):
    """Ends an attempt in float32. ``dtype`` is that of its draws, and ``fault`` its error."""

    def __init__(self, dtype: torch.dtype, fault: Exception | None = None) -> None:
        self.dtype, self.fault = dtype, fault


class Precision:
    """Watches the rounding of one run.

    Args:
        may_promote: Whether to raise `NeedsFloat64`. If not, rounding becomes a problem.
    """

    def __init__(self, run: Run, may_promote: bool) -> None:
        self.run, self.data, self.may_promote = run, run.trainer.data, may_promote
        self._can_compare = self.data.can_be_promoted and self.data.recordable
        self._differs = False

    @cached_property
    def latent_dtype(self) -> torch.dtype:
        """That in which draws are handed back."""
        if self.data.promotion:
            return self.data.promotion.dtype
        sites = map(self.data.survey.sites.get, self.data.survey.names("continuous"))
        dtypes = [site.place.dtype for site in sites if site]
        return max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)

    def check_start(self) -> None:
        """A search has put a Gaussian near the posterior. Other guides start far from it."""
        if isinstance(trainer := self.run.trainer, WhitenedTrainer):
            self._check(partial(self._at_gaussian, trainer), "start")

    def check_guide(self, sampler: Sampler) -> None:
        if isinstance(trainer := self.run.trainer, WhitenedTrainer):
            self._check(partial(self._at_gaussian, trainer), "guide")
        else:
            self._check(partial(self._at_draws, sampler), "guide")

    def check_chains(self, density: TrainingDensity, points: Tensor, strays: Tensor) -> None:
        """``strays`` are points at which trajectories were lost, and which chains never keep."""
        self._differs = False  # The guide's draws no longer count.
        self._check(partial(self._at_points, density, points, strays), "chains")

    def problems(self, sampler: Sampler, others: Sequence[str]) -> list[str]:
        """The problem of a density that rounding spoils, which explains any ``others``."""
        is_narrow = self.data.is_narrow
        is_suspect = not self._can_compare and (bool(others) or is_narrow)
        if not (self._differs or is_suspect) or not self.data.recordable:
            return []
        with self.run.streams("rounding"):
            draws = sampler.few_draws(fingerprint_draws(self.data))
            terms = partial(log_terms, sampler.data, draws)
            if self._differs:
                wide = terms(InFloat64()(sampler.data.model))
                errors = {name: (each - wide[name]).abs().max() for name, each in terms().items()}
            else:
                noise = rounding_noise(lambda: list(terms().values()))
                errors = dict(zip(terms(), map(torch.max, noise), strict=True))
        worst = max(errors.values())
        if not (self._differs or worst > THRESHOLDS.rounding_noise):
            return []
        sites = listed(name for name, error in errors.items() if error >= worst / 2)
        remedy = "Centre and rescale its data, or write it in a form whose terms do not cancel."
        if is_narrow:
            remedy = "Pass float64 data, on a device that has that dtype."
        if self._differs:
            remedy = "Fit again from the start, which computes it in float64."
        dtype = "float32" if is_narrow else "float64"
        return [f"Rounding in {dtype} changes the density of {sites} by enough to matter. {remedy}"]

    def spacing_problems(self, means: Tensor, sds: Tensor, owners: np.ndarray) -> list[str]:
        """The problem of values that are known to more digits than their dtype has."""
        eps = torch.finfo(self.latent_dtype).eps
        gaps = eps * 2 ** means.cpu().double().abs().log2().floor()
        coarse = (sds.cpu() > 0) & (gaps > THRESHOLDS.spacing * sds.cpu())
        if not coarse.any() or eps > torch.finfo(torch.float32).eps:  # Half is the user's choice.
            return []
        dtype = str(self.latent_dtype).removeprefix("torch.")
        other = "Pass float64 data, or fit" if dtype == "float32" else "Fit"
        return [
            f"Rounding to {dtype} blurs the draws of {listed(owners[coarse.numpy()])}, whose "
            f"posterior is narrower than that precision. {other} the distance from a nearby value."
        ]

    def _check(self, compare: Callable[[], bool], stage: str) -> None:
        if not self._can_compare or self._differs:
            return
        try:
            with (
                self.run.streams("rounding", stage),
                self.run.trainer.buffers_kept(),
                torch.no_grad(),
            ):
                differs = compare()
        except FAULTS as error:  # The model may hand its tensors to code that insists on float32.
            excuse(error)
            differs = self._can_compare = False
        self._differs = bool(self.run.team.largest(int(differs)))
        if self._differs and self.may_promote and not self.run.team.largest(self.run.stopped):
            raise NeedsFloat64(self.latent_dtype)

    def _at_gaussian(self, trainer: WhitenedTrainer) -> bool:
        gaussian, density = trainer.gaussian, trainer.density
        points = gaussian.draw(gaussian.noise(_affordable(density)))[0]
        return self._at_points(density, points, points[:0])

    def _at_points(self, density: TrainingDensity, draws: Tensor, strays: Tensor) -> bool:
        if density.precise is density:
            self._can_compare = False
            return False
        return differs_in_float64(density, draws, strays)

    def _at_draws(self, sampler: Sampler) -> bool:
        draws = sampler.few_draws(4 * fingerprint_draws(self.data))

        def total(model: Program | None = None, seed: int = 0) -> Tensor:
            return torch.stack([*log_terms(sampler.data, draws, model, seed).values()]).sum(0)

        narrow = total()
        return _matters(narrow, total(InFloat64()(sampler.data.model))) and narrow.equal(
            total(seed=1)
        )


def place_for_float64(model: Program, call: Call) -> Place | None:
    """Where a model that fails would run, if it could be tried there in float64."""
    place = nominate(gather(model, *call), Request()).candidates[0].place
    return place if has_float64(place.device) and not is_half(place.dtype) else None


@torch.no_grad()
def differs_in_float64(density: TrainingDensity, draws: Tensor, strays: Tensor) -> bool:
    """Whether rounding matters at some of the ``draws``, or at ``strays`` that are as likely."""
    if density.precise is density:
        return False
    draws = draws[:: max(1, len(draws) // _affordable(density))]
    points = torch.cat([draws, strays])
    # A posterior may also be too narrow for the points themselves, so those are unrounded too.
    within = torch.finfo(points.dtype).eps * (torch.rand_like(points) - 0.5).double()
    narrow = density.values(points).cpu().double()
    wide = density.precise.values(points.double() * (1 + within)).cpu()
    # A poor guide has draws far out in the tails, where no error counts.
    floor = wide[: len(draws)].median() - 10 - 3 * math.sqrt(density.size)
    counted = (narrow.maximum(wide) > floor) & (wide > -math.inf)
    # The model may have noise of its own, which differs between the two.
    return _matters(narrow[counted], wide[counted]) and narrow.equal(
        density.values(points).cpu().double()
    )


def _affordable(density: TrainingDensity) -> int:
    count = min(_WORK // density.cost, _DRAWS) if density.recordable else 0
    return max(count, _FEWEST_DRAWS)


def _matters(narrow: Tensor, wide: Tensor) -> bool:
    """Whether log densities at some draws in float32 differ too much from those in float64."""
    errors = narrow - wide
    if not (len(errors) and errors.isfinite().all()):
        return bool(len(errors))
    spread, offset = float(errors.std(correction=0)), abs(float(errors.mean()))
    scale, size = float(wide.std(correction=0)), abs(float(wide.mean()))
    return spread > max(
        THRESHOLDS.rounding_spread, THRESHOLDS.rounding_share * scale
    ) or offset > max(THRESHOLDS.rounding_offset, THRESHOLDS.rounding_offset_share * size)
