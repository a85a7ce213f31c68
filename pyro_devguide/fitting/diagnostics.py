"""Whether a fit can be trusted, and if not, what to try."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.fitting import psis
from pyro_devguide.fitting.run import Run
from pyro_devguide.fitting.sampler import Sampler
from pyro_devguide.fitting.vectorized import INVALID

_LARGEST_K = 0.7
_LARGEST_CORRECTION = 0.15  # posterior sds
_RICHER = (
    "Try a non-centred form for hierarchical priors, tighter priors, a richer guide (full rank, or "
    "a flow such as dg.AutoIAFNormal), or check the result against MCMC."
)


class FitWarning(UserWarning):
    """The fit may be far from the posterior."""


class Diagnosis(NamedTuple):
    elbo: float
    pareto_k: float
    problems: tuple[str, ...]


def diagnose(run: Run, sampler: Sampler) -> Diagnosis:
    """Compare the guide with the posterior by importance sampling, on all the data."""
    problems = list(_training_problems(run))
    recent = run.losses()[-100:]
    unchecked = Diagnosis(-float(recent.nanmean()), math.nan, ())
    try:
        with run.streams("diagnostics"):
            count = _affordable_draws(sampler)
            weighed = sampler.weigh(count) if count else None
    except INVALID as error:
        problems.append(f"The model fails on some of the guide's draws: {error}")
        return unchecked._replace(problems=tuple(problems))
    if weighed is None:
        problems.append(
            "The fit was not checked against the posterior, which needs passes over all the data. "
            "Let fit choose the rows (batch_size=, a plate's subsample_size or a DataLoader), in "
            "larger batches if there are very many."
        )
        return unchecked._replace(problems=tuple(problems))

    log_weights, values = weighed
    finite = log_weights.isfinite()
    if not finite.any():
        run.fail()
    elbo = float(log_weights[finite].mean())
    weights, k = psis.smooth(log_weights)
    if values.shape[1] and (values == values[0]).all():
        k = math.inf
        problems.append(
            "The guide is a point estimate, so it says nothing about uncertainty. Leave guide= out "
            "to fit a distribution."
        )
    elif not sampler.data.survey.names("continuous", "discrete"):
        k = 0.0  # There is nothing to approximate.
    elif k > _LARGEST_K and not _nearly_equal(log_weights):
        problems.append(
            f"The guide misses part of the posterior (Pareto k is {k:.2f}, above {_LARGEST_K}), so "
            f"its spreads are likely too narrow and its means may be off. {_RICHER}"
        )
    elif (correction := _correction(weights, values)) > _LARGEST_CORRECTION:
        problems.append(
            "The posterior's shape is not the guide's: importance weights move a mean or an sd by "
            f"at least {correction:.2f} sd. {_RICHER}"
        )
    if (invalid := 1 - float(finite.double().mean())) > 0.005:
        problems.append(
            f"The model has no density at {invalid:.0%} of the guide's draws. Give the latent sites "
            "priors whose support the model can use."
        )
    if run.trainer.rival_mode(elbo):
        problems.append(
            "The posterior has several modes and the guide covers one. If they differ only in "
            "labels or signs, that is harmless, and an ordering constraint removes it; otherwise "
            "compare fits from several seeds."
        )
    return Diagnosis(elbo, k, tuple(problems))


def _training_problems(run: Run) -> list[str]:
    if run.schedule.converged:
        return []
    if run.stopped:
        return [
            f"The fit was stopped at step {run.step}, before it converged. Call result.resume()."
        ]
    advice = ", or use larger batches" if run.trainer.data.noisy else ""
    return [f"The fit had not converged after {run.step} steps. Call result.resume(){advice}."]


def _affordable_draws(sampler: Sampler) -> int:
    data = sampler.data
    if not data.sweepable:
        return 0
    count = 2**29 // (sampler.elements * data.part_count)
    if not sampler.is_batched():
        count = min(count, 20_000 // (len(data.survey.sites) * data.part_count))
    return min(max(count, 256), 8192) if count >= 8 else 0


def _nearly_equal(log_weights: Tensor) -> bool:
    """Whether the weights hardly vary. Their tail's shape then says little: it ignores scale."""
    weights = log_weights.nan_to_num(-math.inf).softmax(0)
    return len(weights) >= 2000 and float(1 / weights.square().sum()) > 0.85 * len(weights)


def _correction(weights: Tensor, values: Tensor) -> float:
    """The largest change that weighting makes to a mean or log sd, beyond Monte Carlo error."""
    values = values[:, values.std(0) > 0] if values.shape[1] else values
    if not values.shape[1]:
        return 0.0
    standard = (values - values.mean(0)) / values.std(0)
    excess = (weights - 1 / len(weights))[:, None]
    mean = weights @ standard
    squares = (standard - mean).square()
    variance = weights @ squares
    mean_error = torch.linalg.vector_norm(excess * (standard - mean), dim=0)
    variance_error = torch.linalg.vector_norm(excess * (squares - variance), dim=0)
    allowance = math.sqrt(2 * math.log(2 * values.shape[1]))  # The largest of so many errors.
    shifts = mean.abs() - allowance * mean_error
    stretches = (variance.log().abs() - allowance * variance_error / variance) / 2
    return float(torch.maximum(shifts, stretches).max())
