"""Checks a finished fit by importance sampling, and describes its problems for the user."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.errors import INVALID
from pyro_devguide.fitting import psis
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.loop.trainer import Trainer

_LARGEST_K = 0.7
_LARGEST_CORRECTION = 0.2  # posterior sds
_ENOUGH_DRAWS = 2000  # to say anything of tails
_RICHER = (
    "Try a non-centred form for hierarchical priors, tighter priors, or a richer guide (full rank, "
    "or a flow), or check the result against MCMC."
)

Weighed = tuple[Tensor, Tensor]


class Diagnosis(NamedTuple):
    elbo: float
    pareto_k: float
    problems: tuple[str, ...]


def diagnose(run: Run) -> Diagnosis:
    """Compare the guide with the posterior by importance sampling, on all the data."""
    weighed = None
    reason = (
        "that needs passes over all the data. Let fit choose the rows (batch_size=, a plate's "
        "subsample_size or a DataLoader), in larger batches if there are very many."
    )
    try:
        with run.streams("diagnostics"):
            if count := min(run.team.gather(_affordable_draws(run.trainer))):
                weighed = _divided(run, run.trainer.weigh, count)
    except KeyboardInterrupt:
        if run.team.size > 1:  # The ranks are now out of step.
            raise
        reason = "that was interrupted."
    except INVALID as error:
        reason = f"the model fails on some of the guide's draws: {error}"
    if weighed is not None:
        return _compare(run, *weighed)
    problems = *_training_problems(run), f"The fit was not checked against the posterior: {reason}"
    return Diagnosis(-float(run.losses()[-100:].nanmean()), math.nan, problems)


def _compare(run: Run, log_weights: Tensor, values: Tensor) -> Diagnosis:
    problems = _training_problems(run)
    finite = log_weights.isfinite()
    if not finite.any():
        run.fail()
    elbo = float(log_weights[finite].mean())
    values = values[finite]
    weights, k = psis.smooth(log_weights[finite])
    if values.shape[1] and (values == values[0]).all():
        k = math.inf
        problems.append(
            "The guide is a point estimate, so it says nothing about uncertainty. Leave guide= out "
            "to fit a distribution."
        )
    elif not run.trainer.data.survey.names("continuous", "discrete"):
        k = 0.0  # There is nothing to approximate.
    elif k > _LARGEST_K:
        problems.append(
            f"The guide misses part of the posterior (Pareto k is {k:.2f}, above {_LARGEST_K}), so "
            f"its spreads are likely too narrow and its means may be off. {_RICHER}"
        )
    elif (correction := _largest_correction(run, weights, values)) > _LARGEST_CORRECTION:
        problems.append(
            "The posterior's shape is not the guide's: some mean or sd is off by at least "
            f"{correction:.2f} sd. {_RICHER}"
        )
    if (invalid := 1 - float(finite.double().mean())) > 0.005:
        problems.append(
            f"The model has no density at {invalid:.0%} of the guide's draws. Give the sites "
            "priors whose support the model can use."
        )
    if run.trainer.rival_mode(elbo):
        problems.append(
            "The posterior has several modes and the guide covers one. If they differ only in "
            "labels or signs, that is harmless, and an ordering constraint removes it; otherwise "
            "compare fits from several seeds."
        )
    return Diagnosis(elbo, k, tuple(problems))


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


def _training_problems(run: Run) -> list[str]:
    if run.schedule.converged:
        return []
    if run.stopped:
        return [
            f"The fit was stopped at step {run.step}, before it converged. Resume it to finish."
        ]
    advice = ", or use larger batches" if run.trainer.data.noisy else ""
    return [f"The fit had not converged after {run.step} steps. Resume it with more steps{advice}."]


def _affordable_draws(trainer: Trainer) -> int:
    data = trainer.data
    if not data.sweepable:
        return 0
    count = 2**29 // (trainer.elements * data.part_count)
    if not trainer.weighs_in_batches():
        count = min(count, 1000, 20_000 // (len(data.survey.sites) * data.part_count))
    return min(max(count, 256), 8192) if count >= 8 else 0


def _largest_correction(run: Run, weights: Tensor, values: Tensor) -> float:
    """How far importance weights move the guide's moments, with and without wider draws."""
    varies = (values != values[0]).any(0)
    if not varies.any():
        return 0.0
    mean, sd = values.mean(0), values.std(0)
    samples = [(weights, values)]
    with run.streams("tails"):
        enough = len(values) >= _ENOUGH_DRAWS
        wide = _divided(run, run.trainer.weigh_widely, len(values) // 2) if enough else None
    if wide is not None:
        usable = wide[0].isfinite() & wide[1].isfinite().all(1)
        samples.append((psis.smooth(wide[0][usable])[0], wide[1][usable]))
    return max(_correction(w, ((v - mean) / sd)[:, varies]) for w, v in samples)


def _correction(weights: Tensor, standard: Tensor) -> float:
    """The largest weighted mean or log sd of standardised values, beyond Monte Carlo error."""
    mean = weights @ standard
    squares = (standard - mean).square()
    variance = weights @ squares
    mean_error = torch.linalg.vector_norm(weights[:, None] * (standard - mean), dim=0)
    variance_error = torch.linalg.vector_norm(weights[:, None] * (squares - variance), dim=0)
    allowance = math.sqrt(2 * math.log(2 * standard.shape[1]))  # for so many comparisons
    shifts = mean.abs() - allowance * mean_error
    stretches = (variance.log().abs() - allowance * variance_error / variance) / 2
    return float(torch.maximum(shifts, stretches).nan_to_num(0.0).max())
