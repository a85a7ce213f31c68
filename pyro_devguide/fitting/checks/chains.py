"""Says what is wrong with chains that have stopped."""

from __future__ import annotations

from functools import partial

import numpy as np
from torch import Tensor

from pyro_devguide.errors import listed
from pyro_devguide.fitting.checks import weights
from pyro_devguide.mcmc import Chains, SupervisedChains
from pyro_devguide.thresholds import THRESHOLDS

_FAR_APART = 1.1  # R-hat
_FEWEST_DRAWS = 10
_NARROW = (
    "a narrow part of the posterior. Give priors that keep those values from their extremes, "
    "such as a scale from zero."
)
_OVERFLOWING = (
    "the part of the posterior where the density overflows to NaN. Write it in a stable form, as "
    "with logits=, logsigmoid or logsumexp."
)


def run_problems(chains: Chains) -> list[str]:
    """Those of a run whose length the user chose. Only a gross shortfall counts."""
    problems, steps = _divergences(chains) + _cut_off(chains), chains.outcomes().n_steps
    if chains.count < _FEWEST_DRAWS:
        return problems
    mixing, settings = chains.verdict().mixing, chains.settings
    r_hat = np.nan_to_num(mixing.r_hat, nan=np.inf, posinf=np.inf)
    sizes = np.minimum(mixing.ess_bulk, mixing.ess_tail)
    # R-hat scatters by about 1 / ESS for each half chain, which a short run must be allowed.
    limit = THRESHOLDS.plain_r_hat + 8 / chains.count
    least = min(THRESHOLDS.plain_effective_draws, steps.numel() / 20)
    badness = np.fmax((r_hat - 1) / (limit - 1), least / sizes)
    if badness.max() > 1:
        problems.append(
            f"The chains have not mixed in {_blamed(chains, badness, 1)}: R-hat is "
            f"{r_hat.max():.3g} and the effective sample size {np.nan_to_num(sizes).min():.0f}. "
            "Take more draws or, if there are several modes, give priors that identify them."
        )
    share = float((steps >= settings.most_steps).float().mean())
    if settings.ends_at_a_turn and share > THRESHOLDS.saturated_share:
        slowest = _blamed(chains, 1 / sizes.clip(min=1), 0.5 / max(np.nanmin(sizes), 1))
        problems.append(
            f"{share:.0%} of the trajectories were cut short by the tree depth, and the slowest to "
            f"mix is {slowest}. Raise max_tree_depth, or give tighter priors there."
        )
    return problems


def chain_problems(chains: SupervisedChains) -> list[str]:
    """Those that keep a fit from being reliable."""
    problems, (_, mixing, errors, limits) = _divergences(chains), chains.verdict()
    has_diverged, blamed = bool(problems), partial(_blamed, chains)
    r_hat = np.nan_to_num(mixing.r_hat, nan=np.inf, posinf=np.inf)
    if chains.plan.finished and r_hat.max() > _FAR_APART:
        problems.append(
            f"The chains disagree about {blamed(r_hat, _FAR_APART)} (R-hat is {r_hat.max():.3g}, "
            f"above {THRESHOLDS.r_hat}): the posterior has several modes or a long ridge. Give "
            "priors or constraints that identify them."
        )
    elif (shortfall := mixing.shortfall()).max() > 1:
        least = np.minimum(mixing.ess_bulk, mixing.ess_tail).min()
        problems.append(
            f"The chains have not mixed in {blamed(shortfall, 1)}: R-hat is {r_hat.max():.3f} and "
            f"the effective sample size {least:.0f}, where at most {THRESHOLDS.r_hat} and at least "
            f"{THRESHOLDS.effective_draws} are needed. Resume the fit to sample on."
        )
    elif (errors > limits).any():
        problems.append(
            f"Rare, far values make up much of the spread of {blamed(errors / limits, 1)}, so an "
            f"sd has a Monte Carlo error of {errors[errors > limits].max():.0%}. Report quantiles, "
            "which are sound, in place of means and sds."
        )
    elif not chains.plan.finished:
        problems.append("The fit was stopped before its chains had finished. Resume it.")
    if problems and chains.plan.finished and len(chains.dropped) and not has_diverged:
        problems.append(
            f"Before the step size was cut, {chains.plan.dropped_divergences:,} draws diverged at "
            f"{_place(chains, chains.dropped)}, so the chains may miss {_NARROW}"
        )
    return problems + _cut_off(chains)


def _divergences(chains: Chains) -> list[str]:
    if not (diverging := chains.outcomes().diverging).any():
        return []
    return [
        f"{int(diverging.sum()):,} of {diverging.numel():,} draws diverged, at "
        f"{_place(chains, chains.points()[diverging])}, so the chains miss "
        f"{_OVERFLOWING if chains.overflowed else _NARROW}"
    ]


def _cut_off(chains: Chains) -> list[str]:
    """The problem of probabilities whose posterior goes on past the last float64 below 1."""
    draws, crowded = chains.sites(), []
    for name in chains.target.probabilities():
        shares = (1 - draws[name] < THRESHOLDS.near_one).float().mean((0, 1))
        if (shares > THRESHOLDS.share_near_one).any():
            crowded.append(name)
    if not crowded:
        return []
    return [
        f"Rounding cuts off the posterior of {listed(crowded)}, much of which is too near 1 for "
        "float64. Give the prior larger concentrations, or sample the logit."
    ]


def _blamed(chains: Chains, badness: np.ndarray, limit: float) -> str:
    """The sites of those of the verdict's columns that are worse than ``limit``."""
    order = np.argsort(-badness)[: int((badness > limit).sum())]
    sites = chains.target.survey.owners(chains.target.names)
    return listed(sites[chains.verdict().columns[order]])


def _place(chains: Chains, diverged: Tensor) -> str:
    points = chains.points().flatten(0, 1)
    standard = (diverged - points.mean(0)) / points.std(0, correction=0)
    return f"unusual values of {listed(chains.target.unpacker.owners()[weights.oddest(standard)])}"
