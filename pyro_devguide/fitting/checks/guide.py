"""Checks a trained guide against the posterior, by importance sampling on all the data."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.errors import INVALID, listed
from pyro_devguide.fitting.checks import psis, weights
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.loop.trainer import Trainer
from pyro_devguide.posterior.watched import watched_owners
from pyro_devguide.thresholds import THRESHOLDS

_ENOUGH_DRAWS = 2000  # to say anything of tails
_FIRST_DRAWS = 512

Weighed = tuple[Tensor, Tensor]


class Diagnosis(NamedTuple):
    """What importance sampling says of a guide."""

    elbo: float
    pareto_k: float
    problems: tuple[str, ...]
    doubtful: bool = False
    """Whether a check came so near to failing that chains are worth their time."""
    cut: bool = False
    """Whether some site's gradient is cut."""
    draws: Tensor | None = None
    """The watched values of the draws that were weighed."""
    evidence: float = math.nan
    """The log of the posterior mass that the guide covers."""


def diagnose(run: Run, remedy: Callable[[], str], chains_follow: bool) -> Diagnosis:
    """Compare the guide with the posterior.

    Args:
        remedy: gives the next step for a guide of the wrong shape.
        chains_follow: whether chains would take over, so that a plain failure needs few draws.
    """
    reason = (
        "that needs passes over all the data. Let fit choose the rows (batch_size=, a plate's "
        "subsample_size or a DataLoader), in larger batches if there are very many."
    )
    weighed, hopeless = None, False
    try:
        with run.streams("diagnostics"):
            count = min(run.team.gather(_affordable_draws(run.trainer)))
            if count and chains_follow:
                weighed = run.trainer.weigh(min(count, _FIRST_DRAWS))
                hopeless = run.abandoned or not weighed[0].std() < 1
        if count and not hopeless:
            with run.streams("diagnostics"):
                weighed = _divided(run, run.trainer.weigh, count)
    except KeyboardInterrupt:
        if run.team.size > 1:  # The ranks are now out of step.
            raise
        run.stop()
        reason = "that was interrupted."
    except INVALID as error:
        reason = f"the model fails on some of the guide's draws: {error}"
    if weighed is None:
        unchecked = f"The fit was not checked against the posterior: {reason}"
        problems = *_training_problems(run), unchecked
        return Diagnosis(-float(run.losses()[-100:].nanmean()), math.nan, problems)
    diagnosis = _compare(run, *weighed, remedy)
    return diagnosis._replace(doubtful=diagnosis.doubtful or hopeless)


def _compare(run: Run, log_weights: Tensor, values: Tensor, remedy: Callable[[], str]) -> Diagnosis:
    trainer, survey, problems = run.trainer, run.trainer.data.survey, _training_problems(run)
    finite = log_weights.isfinite()
    if not finite.any():
        run.fail()
    sites = watched_owners(trainer.data)
    usable, log_weights = values[finite], log_weights[finite]
    mean = usable.mean(0)
    sd = (usable - mean).square().mean(0).sqrt()
    standard, elbo = (usable - mean) / sd, float(log_weights.mean())
    smoothed, k = psis.smooth(log_weights)
    evidence = float(log_weights.logsumexp(0)) - math.log(len(finite))
    limit, correction = psis.k_threshold(len(usable)), 0.0
    is_covered = k <= limit
    is_mild = log_weights.max() - log_weights.median() < THRESHOLDS.mild_weights
    samples, doubtful = [(smoothed, standard)], k > THRESHOLDS.notable_k and trainer.is_noncentred
    if (is_covered or is_mild) and (wide := _wider(run, len(usable))) is not None:
        smoothed, wide_k = psis.smooth(wide[0])
        samples.append((smoothed, (wide[1] - mean) / sd))
        # The shape ignores scale, so a slight skew looks like a heavy tail. Wider draws cover it.
        is_covered |= wide_k <= limit

    def blamed(columns: list[int]) -> str:
        return listed([*sites[columns]] or trainer.data.local_sites())

    if values.shape[1] and (values == values[0]).all():
        k = math.inf
        problems.append(
            f"The guide is a point estimate of {listed(sites)}, so it says nothing about "
            "uncertainty. Leave guide= out to fit a distribution."
        )
    elif not survey.names("continuous", "discrete"):
        k = 0.0  # There is nothing to approximate.
    elif not is_covered:
        heaviest = standard[log_weights.topk(len(usable) // 20 + 1).indices]
        problems.append(
            f"The guide misses part of the posterior, most of all in "
            f"{blamed(weights.oddest(heaviest))} (Pareto k is {k:.2f}, above {limit:.2g}), so its "
            f"spreads are likely too narrow and its means may be off. {remedy()}"
        )
    elif len(sites):
        each = torch.stack([weights.corrections(*sample) for sample in samples]).amax(0)
        each = each * (usable != usable[0]).any(0)
        if (correction := float(each.max())) > THRESHOLDS.correction:
            worst = each.argsort(descending=True)[: (each > THRESHOLDS.correction).sum()]
            problems.append(
                f"The posterior's shape is not the guide's: a mean or sd of "
                f"{blamed(worst.tolist())} is off by at least {correction:.2f} sd. {remedy()}"
            )
    if (invalid := 1 - float(finite.double().mean())) > THRESHOLDS.impossible_share:
        outside = ((values[~finite] - mean) / sd).nan_to_num(0.0)
        problems.append(
            f"The model has no density at {invalid:.0%} of the guide's draws, for their values of "
            f"{blamed(weights.oddest(outside))}. Give priors whose support the model can use."
        )
    problems += _angle_problems(run, sites, usable)
    doubtful |= correction > THRESHOLDS.notable_correction
    with run.streams("gradients"):
        cut = trainer.cut_sites() if problems or doubtful else []
    if cut:  # It explains the other problems.
        problems = [
            f"The gradient of {listed(cut)} is cut: the model's density changes with the value in "
            "a way that autograd does not see, so the fit ignores that part. Compute it with "
            "smooth torch operations, without .item(), .detach(), NumPy or rounding."
        ]
    return Diagnosis(elbo, k, tuple(problems), doubtful, bool(cut), usable, evidence)


def _wider(run: Run, count: int) -> Weighed | None:
    """Draws that reach into the tails, if the trainer has them and there are enough to tell."""
    with run.streams("tails"):
        enough = count >= _ENOUGH_DRAWS
        wide = _divided(run, run.trainer.weigh_widely, count // 2) if enough else None
    if wide is None:
        return None
    usable = wide[0].isfinite() & wide[1].isfinite().all(1)
    return wide[0][usable], wide[1][usable]


def _angle_problems(run: Run, sites: np.ndarray, values: Tensor) -> list[str]:
    """Only the default guide keeps to one turn of a density that repeats."""
    spans = zip(sites, (values.amax(0) - values.amin(0)).tolist(), strict=True)
    known = run.trainer.data.survey.sites
    if wound := [name for name, span in spans if known[name].is_angle and span > 2 * math.pi]:
        return [
            f"The guide spreads the angle {listed(wound)} over more than one turn, where its "
            "density repeats. Use the default guide, on all the data."
        ]
    return []


def _training_problems(run: Run) -> list[str]:
    if run.schedule.converged:
        return []
    if run.stopped:
        return [
            f"The fit was stopped at step {run.step}, before it converged. Resume it to finish."
        ]
    data, last = run.trainer.data, run.monitor.last
    moving = ""
    if last and len(sites := run.trainer.moment_sites()):
        shifts = last[2][: len(sites)].abs()
        worst = shifts.argsort(descending=True)[: (shifts >= 0.7 * shifts.max()).sum()]
        moving = f", and was moving most in {listed(sites[worst.tolist()])}"
    advice = ", or use larger batches" if data.noisy else ""
    return [
        f"The fit had not converged after {run.step} steps{moving}. "
        f"Resume it with more steps{advice}."
    ]


def _divided(run: Run, weigh: Callable[[int], Weighed | None], count: int) -> Weighed | None:
    """Have each rank weigh some of the draws, against all the data, and pool them."""
    team = run.team
    if team.size == 1:
        return weigh(count)
    with team.together(), run.streams(weigh.__name__, team.rank):
        mine = weigh(math.ceil(count / team.size))
    if mine is None:
        return None
    log_weights, values = zip(*team.gather(mine), strict=True)
    return torch.cat(log_weights), torch.cat(values)


def _affordable_draws(trainer: Trainer) -> int:
    data = trainer.data
    if not data.sweepable:
        return 0
    count = 2**29 // (trainer.elements * data.part_count)
    if not trainer.weighs_in_batches():
        count = min(count, 1000, 20_000 // (len(data.survey.sites) * data.part_count))
    return min(max(count, 256), 8192) if count >= 8 else 0
