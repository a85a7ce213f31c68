"""Says what is wrong with chains that have stopped."""

from __future__ import annotations

import numpy as np

from pyro_devguide.fitting.checks import weights
from pyro_devguide.fitting.checks.modes import Rival
from pyro_devguide.fitting.checks.sites import listed
from pyro_devguide.mcmc import Chains
from pyro_devguide.mcmc.mixing import LARGEST_R_HAT, LEAST_ESS
from pyro_devguide.posterior.watched import thinned

_FAR_APART = 1.1  # R-hat


def chain_problems(chains: Chains, rival: Rival | None) -> list[str]:
    """``rival`` is a mode that the guide did not cover."""
    problems, (columns, mixing, errors, limits) = [], chains.verdict()
    sites = chains.target.survey.owners(chains.target.names)
    diverging = chains.outcomes().diverging.flatten()

    def blamed(badness: np.ndarray, limit: float) -> str:
        order = np.argsort(-badness)[: int((badness > limit).sum())]
        return listed(sites[columns[order]])

    if diverging.any():
        points = chains.points().flatten(0, 1)
        standard = (points[diverging] - points.mean(0)) / points.std(0)
        where = listed(chains.target.unpacker.owners()[weights.oddest(standard)])
        problems.append(
            f"{int(diverging.sum()):,} of {len(diverging):,} draws diverged, at unusual values of "
            f"{where}, so the chains miss a narrow part of the posterior. Give priors that keep "
            "those values from their extremes, such as a scale from zero."
        )
    r_hat = np.nan_to_num(mixing.r_hat, nan=np.inf, posinf=np.inf)
    if chains.plan.finished and r_hat.max() > _FAR_APART:
        problems.append(
            f"The chains disagree about {blamed(r_hat, _FAR_APART)} (R-hat is {r_hat.max():.3g}, "
            f"above {LARGEST_R_HAT}): the posterior has several modes or a long ridge. Give "
            "priors or constraints that identify them."
        )
    elif (shortfall := mixing.shortfall()).max() > 1:
        least = np.minimum(mixing.ess_bulk, mixing.ess_tail).min()
        problems.append(
            f"The chains have not mixed in {blamed(shortfall, 1)}: R-hat is {r_hat.max():.3f} and "
            f"the effective sample size {least:.0f}, where at most {LARGEST_R_HAT} and at least "
            f"{LEAST_ESS} are needed. Resume the fit to sample on."
        )
    elif (errors > limits).any():
        problems.append(
            f"Rare, far values make up much of the spread of {blamed(errors / limits, 1)}, so an "
            f"sd has a Monte Carlo error of {errors[errors > limits].max():.0%}. Report quantiles, "
            "which are sound, in place of means and sds."
        )
    elif not chains.plan.finished:
        problems.append("The fit was stopped before its chains had finished. Resume it.")
    if rival and not rival.is_among(thinned(chains.values().flatten(0, 1).T).T.cpu().double()):
        problems.append(rival.problem)
    return problems
