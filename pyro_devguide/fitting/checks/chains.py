"""Says what is wrong with chains that have stopped."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from pyro_devguide.errors import listed
from pyro_devguide.fitting.checks import weights
from pyro_devguide.mcmc import Chains
from pyro_devguide.thresholds import THRESHOLDS

_FAR_APART = 1.1  # R-hat


def chain_problems(chains: Chains) -> list[str]:
    problems, (columns, mixing, errors, limits) = [], chains.verdict()
    sites = chains.target.survey.owners(chains.target.names)
    diverging = chains.outcomes().diverging.flatten()

    def blamed(badness: np.ndarray, limit: float) -> str:
        order = np.argsort(-badness)[: int((badness > limit).sum())]
        return listed(sites[columns[order]])

    points = chains.points().flatten(0, 1)

    def place(diverged: Tensor) -> str:
        standard = (diverged - points.mean(0)) / points.std(0)
        return (
            f"unusual values of {listed(chains.target.unpacker.owners()[weights.oddest(standard)])}"
        )

    narrow = (
        "a narrow part of the posterior. Give priors that keep those values from their extremes, "
        "such as a scale from zero."
    )
    if diverging.any():
        cause = narrow
        if chains.plan.overflowed:
            cause = (
                "the part of the posterior where the density overflows to NaN. Write it in a "
                "stable form, as with logits=, logsigmoid or logsumexp."
            )
        problems.append(
            f"{int(diverging.sum()):,} of {len(diverging):,} draws diverged, at "
            f"{place(points[diverging])}, so the chains miss {cause}"
        )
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
    if problems and chains.plan.finished and len(chains.dropped) and not diverging.any():
        problems.append(
            f"Before the step size was cut, {chains.plan.dropped_divergences:,} draws diverged at "
            f"{place(chains.dropped)}, so the chains may miss {narrow}"
        )
    return problems
